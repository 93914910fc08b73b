from raypool.supervisor.throughput import Throughput


def test_rates_cover_the_last_ten_seconds_and_outlive_an_engines_restart():
    throughput = Throughput()
    for second in range(30):
        restarts, age = (1, second) if second < 25 else (2, second - 25)
        throughput.sample(
            [{"index": 0, "restarts": restarts, "requests": 2 * age, "tokens": 50 * age}], second
        )
    expected = {"requests_per_s": 1.8, "prompt_tokens_per_s": 0, "generated_tokens_per_s": 45}
    assert throughput.status() == expected and throughput.is_busy

    for second in range(30, 34):
        throughput.sample([{"index": 0, "restarts": 2, "requests": 8, "tokens": 200}], second)
    assert not throughput.is_busy
