"""`raypool batch` and `raypool embed`."""

import json
from typing import Annotated, Any, Literal

import typer
from typer import Option

from raypool.batch.settings import DPI, ERROR_RATE, ERROR_SAMPLE, Columns, Settings
from raypool.cli.common import AddressOption, plain_errors
from raypool.cli.settings import WORDS, DryRun, read_config, show_dry_run
from raypool.config import Config
from raypool.errors import ConfigError
from raypool.vllm_compat.names import Flag

_COLUMNS: dict[str, Any] = {"rich_help_panel": "Columns"}
_SAMPLING: dict[str, Any] = {"rich_help_panel": "Sampling (greedy by default)"}
_RUNNING: dict[str, Any] = {"rich_help_panel": "Running"}
MaybeWords = Annotated[
    list[str] | None,
    typer.Argument(help="A YAML file or a model, and flags of `vllm serve`; or --attach.", **WORDS),
]
Input = Annotated[
    str,
    Option(
        help="Parquet, JSON Lines or CSV; or a folder or a quoted glob of those, or of images, "
        "PDFs, video or audio."
    ),
]
Output = Annotated[str, Option(help="A folder. Like --input, it may be s3:// or gs://.")]
Column = Annotated[str | None, Option(metavar="NAME", **_COLUMNS)]
ImageColumns = Annotated[list[str] | None, Option(metavar="NAME", help="Repeatable.", **_COLUMNS)]
Keep = Annotated[
    list[str] | None, Option(metavar="NAME", help="Copy it to the output. Repeatable.", **_COLUMNS)
]
HeaderLine = Annotated[
    int | None, Option(min=1, metavar="N", help="A CSV header's line, from 1.", **_COLUMNS)
]
AllKinds = Annotated[
    bool, Option("--all-kinds", help="Read a folder's PDFs, video and audio beside its images.")
]
Dpi = Annotated[int, Option(min=1, help="The resolution of a PDF's pages.")]
OutputFormat = Annotated[
    Literal["parquet", "openai"],
    Option(help="With openai, --output is one JSON Lines file, as from `vllm run-batch`."),
]
Attach = Annotated[
    str | None, Option(metavar="NAME", help="Use this running pool and its cache.", **_RUNNING)
]
ErrorRate = Annotated[
    float | None,
    Option(
        min=0,
        max=1,
        help="Stop when a larger share of rows fails.",
        show_default=f"{ERROR_RATE}, of {ERROR_SAMPLE} rows or more",
        **_RUNNING,
    ),
]
Retry = Annotated[bool, Option("--retry-errors", help="Do the failed rows again.", **_RUNNING)]
RowsPerFile = Annotated[
    int | None, Option(min=1, help="A kill loses the files in progress.", **_RUNNING)
]
Concurrency = Annotated[int | None, Option(min=1, help="Rows in flight.", **_RUNNING)]


def batch(
    context: typer.Context,
    input: Input,
    output: Output,
    words: MaybeWords = None,
    output_format: OutputFormat = "parquet",
    prompt: Annotated[str | None, Option(help="For rows that have none.")] = None,
    id_column: Column = None,
    prompt_column: Column = None,
    image_column: ImageColumns = None,
    video_column: ImageColumns = None,
    audio_column: ImageColumns = None,
    messages_column: Column = None,
    keep: Keep = None,
    header_line: HeaderLine = None,
    all_kinds: AllKinds = False,
    dpi: Dpi = DPI,
    max_tokens: Annotated[int | None, Option(min=1, **_SAMPLING)] = None,
    temperature: Annotated[float | None, Option(min=0, **_SAMPLING)] = None,
    top_p: Annotated[float | None, Option(min=0, max=1, **_SAMPLING)] = None,
    seed: Annotated[int | None, Option(**_SAMPLING)] = None,
    params: Annotated[
        str | None, Option(metavar="JSON", help="Any other fields of a chat request.", **_SAMPLING)
    ] = None,
    max_error_rate: ErrorRate = None,
    retry_errors: Retry = False,
    rows_per_file: RowsPerFile = None,
    concurrency: Concurrency = None,
    attach: Attach = None,
    address: AddressOption = None,
    dry_run: DryRun = False,
) -> None:
    """Answer every row of the input, into Parquet. The same command resumes a job."""
    with plain_errors():
        flags = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
        sampling = _chat_params(params) | {k: v for k, v in flags.items() if v is not None}
        images, kept = tuple(image_column or ()), tuple(keep or ())
        clips = tuple(video_column or ()), tuple(audio_column or ())
        columns = Columns(id_column, prompt_column, images, messages_column, kept, *clips)
        running = rows_per_file, concurrency, max_error_rate, retry_errors, header_line
        settings = Settings(
            "answers",
            input,
            output,
            columns,
            prompt,
            sampling,
            *running,
            output_format,
            dpi,
            all_kinds,
        )
        _run(_pool(words, attach, context), settings, address, dry_run)


def embed(
    context: typer.Context,
    input: Input,
    output: Output,
    words: MaybeWords = None,
    id_column: Column = None,
    image_column: ImageColumns = None,
    video_column: ImageColumns = None,
    audio_column: ImageColumns = None,
    messages_column: Column = None,
    keep: Keep = None,
    header_line: HeaderLine = None,
    all_kinds: AllKinds = False,
    dpi: Dpi = DPI,
    max_error_rate: ErrorRate = None,
    retry_errors: Retry = False,
    rows_per_file: RowsPerFile = None,
    concurrency: Concurrency = None,
    attach: Attach = None,
    address: AddressOption = None,
    dry_run: DryRun = False,
) -> None:
    """Encode every image, page and clip of the input, into Parquet that `cache.preload` reads."""
    with plain_errors():
        images, kept = tuple(image_column or ()), tuple(keep or ())
        clips = tuple(video_column or ()), tuple(audio_column or ())
        columns = Columns(id_column, None, images, messages_column, kept, *clips)
        running = rows_per_file, concurrency, max_error_rate, retry_errors, header_line
        if isinstance(pool := _pool(words, attach, context), Config):
            # Without engines, and without the preload that this job may be about to write.
            cache = pool.cache.model_copy(update={"preload": ()})
            pool = pool.with_options({Flag.DATA_PARALLEL_SIZE: 0}).model_copy(
                update={"cache": cache}
            )
        _run(
            pool,
            Settings(
                "embeddings",
                input,
                output,
                columns,
                None,
                {},
                *running,
                dpi=dpi,
                all_kinds=all_kinds,
            ),
            address,
            dry_run,
        )


def _pool(words: list[str] | None, attach: str | None, context: typer.Context) -> Config | str:
    if words and not attach:
        return read_config(words, context)
    if words or not attach:
        given = f", not both; got {' '.join(words)!r:.200}" if words else ""
        raise ConfigError(
            f"give either CONFIG and vLLM's flags, to start a pool, or --attach NAME{given}"
        )
    return attach


def _chat_params(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    try:
        params = json.loads(text)
        if not isinstance(params, dict):
            raise ValueError("expected an object")
        from raypool.vllm_compat.flags import check_chat_params

        check_chat_params(params)
    except ValueError as error:
        raise ConfigError(f"--params: {error}") from None
    return params


def _run(pool: Config | str, settings: Settings, address: str | None, dry_run: bool) -> None:
    if dry_run:
        if not isinstance(pool, Config):
            raise ConfigError("--dry-run shows the pool that would start, and --attach starts none")
        show_dry_run(pool, address)
    from raypool.batch.job import run_job

    summary = run_job(pool, settings, address)
    print(summary)
    raise typer.Exit(int(summary.failed))
