import json

import pytest

from raypool import Config, ConfigError
from raypool.bench import report
from raypool.bench.cache_sizes import Use, curve, size_cache, suggested, uses_in
from raypool.bench.replay import Outcome, limits_of, speed_of
from raypool.bench.traffic import Traffic
from tests.support.prompts import picture, user

MIB = 1 << 20


def traffic(folder, *lines):
    texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
    (file := folder / "requests.jsonl").write_text("\ufeff" + "\r\n".join(texts))
    return Traffic(file)


def test_requests_come_in_the_order_of_their_times_counted_from_the_first(tmp_path):
    lines = {"body": {"n": 1}, "arrival_s": 1002.5}, "", {"body": {"n": 2}, "arrival_s": 1000}
    read = [(n, line.body, line.arrival_s) for n, line in traffic(tmp_path, *lines)]
    assert read == [(3, {"n": 2}, 0), (1, {"n": 1}, 2.5)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "line 2: Invalid JSON"),
        ({"messages": []}, "line 2: body: Field required"),
        ({"body": {}, "url": "/v1/embeddings"}, "line 2: url: .*/v1/chat/completions"),
        ({"body": {}, "arrival_s": 1}, "line 1 has no arrival_s"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(ConfigError, match=cause):
        traffic(tmp_path, {"body": {}}, line)


def test_goodput_counts_the_answers_within_every_limit():
    outcomes = [
        Outcome(1, [0.1, 0.11, 0.12], tokens=3),
        Outcome(2, [0.9, 0.91], tokens=2),
        Outcome(3, [0.1, 0.5], tokens=2),
        Outcome(4, [0.1], tokens=1, error="cut"),
    ]
    figures = speed_of(outcomes, 2, limits_of(["ttft:500", "tpot:20.5"]))
    assert (figures["requests_per_second"], figures["goodput_per_second"]) == (1.5, 0.5)
    assert figures["first_token_p50_s"] == 0.1
    with pytest.raises(ConfigError, match="expected ttft:MS"):
        limits_of(["ttft=500"])


def test_a_goodput_of_nothing_has_no_ratio(tmp_path):
    rows = report.rows_of({"w": {"stock": [{"a": 0, "b": 1}], "raypool": [{"a": 2, "b": 2}]}})
    assert [row.raypool_is for row in rows if row.system == "stock"] == [None, 2]
    report.write(tmp_path, rows, {})


def test_the_suggested_cache_holds_what_comes_again_and_no_more():
    cycle = [Use(f"{n % 8}", 64 * MIB, False) for n in range(80)]
    once = [Use(f"once {n}", 64 * MIB, False) for n in range(80)]
    points = curve(cycle + once)
    assert (points[0].hit_rate, points[-1].hit_rate) == (0, 72 / 160)
    assert 8 * 64 * MIB <= suggested(points).max_bytes < 10 * 64 * MIB
    assert suggested(curve(once)).max_bytes == 0


@pytest.mark.slow
async def test_sizes_come_from_the_models_processor_and_prefixes_from_the_messages(qwen, tmp_path):
    a, b = picture(1, (96, 64)), picture(2, (192, 64))
    chats = [user(a)], [user(a), user(b)], [user("Now", a)], [user(a[:-40])]
    requests = traffic(tmp_path, *({"body": {"messages": messages}} for messages in chats))

    uses = await uses_in(requests, Config(model=qwen))

    rows = [(use.nbytes // (3 * 128 * 4), use.is_in_prefix) for use in uses]
    assert [(cost // 6, known) for cost, known in rows] == [(1, 0), (1, 1), (2, 0), (1, 0)]
    assert len({use.key for use in uses}) == 2


@pytest.mark.slow
def test_it_draws_the_curve_and_suggests_a_size_that_a_config_takes(qwen, tmp_path, capsys):
    requests = traffic(tmp_path, *[{"body": {"messages": [user(picture(1, (96, 64)))]}}] * 2)
    size_cache(requests, Config(model=qwen), tmp_path)
    assert "Suggested: cache: {max_size: 1MiB}" in capsys.readouterr().out
    assert (tmp_path / "cache.png").read_bytes().startswith(b"\x89PNG")
