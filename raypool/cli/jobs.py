"""`raypool batch` and `raypool embed`."""

import json
from functools import partial
from typing import Annotated, Any, Literal

import typer
from typer import Option

from raypool.batch.settings import DPI, ERROR_RATE, ERROR_SAMPLE, Columns, Settings
from raypool.cli.common import AddressOption
from raypool.cli.dry_run import DryRun, Nodes, is_dry_run, show_dry_run
from raypool.cli.settings import WORDS, Assignments, read_config
from raypool.config import Config
from raypool.errors import ConfigError
from raypool.vllm_compat.names import Flag

_INTERRUPTED = 130
# One kind of option for each panel of `--help`.
_column_option = partial(Option, metavar="NAME", rich_help_panel="Columns")
_sampling_option = partial(Option, rich_help_panel="Sampling (greedy by default)")
_running_option = partial(Option, rich_help_panel="Running")
MaybeWords = Annotated[
    list[str] | None,
    typer.Argument(
        help="A YAML config file, or a model's Hugging Face name or folder. Any flags of "
        "`vllm serve` may follow, and override the file. Leave all of this out if you "
        "use --attach.",
        **WORDS,
    ),
]
Input = Annotated[
    str,
    Option(
        help="The data to read: a table (Parquet, JSON Lines or CSV), or a folder or "
        "quoted glob of tables, images, PDFs, video or audio. May be a local path, or "
        "an s3:// or gs:// URL."
    ),
]
Output = Annotated[
    str,
    Option(
        help="The folder to write Parquet files to. May be a local path, or an s3:// or gs:// URL."
    ),
]
IdColumn = Annotated[
    str | None,
    _column_option(help="The column that holds each row's id. By default, `id` or `custom_id`."),
]
PromptColumn = Annotated[
    str | None,
    _column_option(help="The column that holds each row's prompt. By default, `prompt`."),
]
MessagesColumn = Annotated[
    str | None,
    _column_option(help="The column that holds each row's chat messages. By default, `messages`."),
]
ImageColumns = Annotated[
    list[str] | None,
    _column_option(
        help="A column of images, as paths, URLs, bytes or base64. Repeat the flag for "
        "several columns. By default, `image` or `images`."
    ),
]
VideoColumns = Annotated[
    list[str] | None,
    _column_option(
        help="A column of videos. Repeat the flag for several columns. By default, `video` "
        "or `videos`, if there are no images."
    ),
]
AudioColumns = Annotated[
    list[str] | None,
    _column_option(
        help="A column of audio clips. Repeat the flag for several columns. By default, "
        "`audio` or `audios`, if there are no images."
    ),
]
Keep = Annotated[
    list[str] | None,
    _column_option(
        help="An input column to copy to the output. Repeat the flag for several columns."
    ),
]
HeaderLine = Annotated[
    int | None,
    _column_option(
        min=1,
        metavar="N",
        help="The line of a CSV file that holds the column names, counted from 1. By "
        "default, the job finds the line itself.",
    ),
]
AllKinds = Annotated[
    bool,
    Option(
        "--all-kinds",
        help="Also read the PDFs, video and audio in a folder of images. By default, the "
        "job skips them if the folder has images.",
    ),
]
Dpi = Annotated[
    int, Option(min=1, help="The resolution at which PDF pages become images, in dots per inch.")
]
OutputFormat = Annotated[
    Literal["parquet", "openai"],
    Option(
        help="The format of the output. With openai, --output names one JSON Lines file in "
        "OpenAI's batch format, as `vllm run-batch` writes it."
    ),
]
Attach = Annotated[
    str | None,
    _running_option(
        metavar="NAME",
        help="Use the running pool with this name, and its cache, instead of starting a "
        "pool. A pool is named `default` unless its config sets `name`.",
    ),
]
ErrorRate = Annotated[
    float | None,
    _running_option(
        min=0,
        max=1,
        help="Stop the job if more than this share of its rows fail.",
        show_default=f"{ERROR_RATE}, once {ERROR_SAMPLE} rows are done",
    ),
]
Retry = Annotated[
    bool,
    _running_option(
        "--retry-errors", help="When resuming a job, also process the rows that failed before."
    ),
]
Prune = Annotated[
    bool,
    _running_option(
        "--prune",
        help="Delete the output's rows that are no longer in the input. By default they stay, "
        "with `in_input` set to false.",
    ),
]
RowsPerFile = Annotated[
    int | None,
    _running_option(
        min=1,
        help="How many input rows go into each output file. A job that is killed loses "
        "only its unfinished files, so smaller files lose less work. By default, this "
        "depends on the size of the input.",
    ),
]
Concurrency = Annotated[
    int | None,
    _running_option(
        min=1,
        help="How many rows are processed at once. By default, this depends on the size of "
        "the pool.",
    ),
]


def batch(
    context: typer.Context,
    input: Input,
    output: Output,
    words: MaybeWords = None,
    output_format: OutputFormat = "parquet",
    prompt: Annotated[
        str | None,
        Option(help="The prompt for each media file, and for each row with media but no prompt."),
    ] = None,
    id_column: IdColumn = None,
    prompt_column: PromptColumn = None,
    image_column: ImageColumns = None,
    video_column: VideoColumns = None,
    audio_column: AudioColumns = None,
    messages_column: MessagesColumn = None,
    keep: Keep = None,
    header_line: HeaderLine = None,
    all_kinds: AllKinds = False,
    dpi: Dpi = DPI,
    max_tokens: Annotated[
        int | None,
        _sampling_option(
            min=1,
            help="The most tokens in each answer. By default, an answer may fill the model's "
            "context.",
        ),
    ] = None,
    temperature: Annotated[
        float | None,
        _sampling_option(
            min=0, help="The sampling temperature. 0 always picks the most likely token."
        ),
    ] = None,
    top_p: Annotated[
        float | None,
        _sampling_option(
            min=0,
            max=1,
            help="Sample only from the most likely tokens, whose probabilities add up to this "
            "value. Has no effect at temperature 0.",
        ),
    ] = None,
    seed: Annotated[
        int | None, _sampling_option(help="The random seed for sampling each answer.")
    ] = None,
    params: Annotated[
        str | None,
        _sampling_option(
            metavar="JSON",
            help="Any other fields of a chat request, such as `stop` or `response_format`, as "
            "a JSON object. They apply to every row.",
        ),
    ] = None,
    max_error_rate: ErrorRate = None,
    retry_errors: Retry = False,
    retry_cut: Annotated[
        bool,
        _running_option(
            "--retry-cut",
            help="When resuming a job, also redo the answers that were cut short. --max-tokens "
            "may then be higher than before.",
        ),
    ] = False,
    prune: Prune = False,
    rows_per_file: RowsPerFile = None,
    concurrency: Concurrency = None,
    attach: Attach = None,
    assignments: Assignments = None,
    address: AddressOption = None,
    dry_run: DryRun = False,
    nodes: Nodes = None,
) -> None:
    """Run the model on every row or file of a data set, and save the answers.

    To resume a job that was interrupted, run the same command again.
    """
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
        prune,
        retry_cut,
    )
    _run(_pool(words, assignments, attach, context), settings, address, dry_run, nodes)


def embed(
    context: typer.Context,
    input: Input,
    output: Output,
    words: MaybeWords = None,
    id_column: IdColumn = None,
    image_column: ImageColumns = None,
    video_column: VideoColumns = None,
    audio_column: AudioColumns = None,
    messages_column: MessagesColumn = None,
    keep: Keep = None,
    header_line: HeaderLine = None,
    all_kinds: AllKinds = False,
    dpi: Dpi = DPI,
    max_error_rate: ErrorRate = None,
    retry_errors: Retry = False,
    prune: Prune = False,
    rows_per_file: RowsPerFile = None,
    concurrency: Concurrency = None,
    attach: Attach = None,
    assignments: Assignments = None,
    address: AddressOption = None,
    dry_run: DryRun = False,
    nodes: Nodes = None,
) -> None:
    """Compute the embeddings of every image, page and clip in a data set.

    The embeddings are saved as Parquet. A pool loads them into its cache if its config names the
    output folder in `cache.preload`. To resume a job that was interrupted, run the same command
    again.
    """
    images, kept = tuple(image_column or ()), tuple(keep or ())
    clips = tuple(video_column or ()), tuple(audio_column or ())
    columns = Columns(id_column, None, images, messages_column, kept, *clips)
    running = rows_per_file, concurrency, max_error_rate, retry_errors, header_line
    if isinstance(pool := _pool(words, assignments, attach, context), Config):
        # This job needs no engines. It also skips `cache.preload`, which may name the very
        # folder that the job is about to write.
        cache = pool.cache.model_copy(update={"preload": ()})
        pool = pool.with_options({Flag.DATA_PARALLEL_SIZE: 0}).model_copy(update={"cache": cache})
    settings = Settings(
        "embeddings",
        input,
        output,
        columns,
        None,
        {},
        *running,
        dpi=dpi,
        all_kinds=all_kinds,
        prune=prune,
    )
    _run(pool, settings, address, dry_run, nodes)


def _pool(
    words: list[str] | None,
    assignments: list[str] | None,
    attach: str | None,
    context: typer.Context,
) -> Config | str:
    """The config of the pool to start, or the name of the running pool to attach to."""
    if words and not attach:
        return read_config(words, context, assignments)
    if attach and assignments:
        raise ConfigError("--set changes the pool that would start, and --attach starts none")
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


def _run(
    pool: Config | str,
    settings: Settings,
    address: str | None,
    dry_run: bool,
    nodes: list[str] | None,
) -> None:
    from raypool.batch.job import check_job, run_job

    if is_dry_run(dry_run, nodes):
        if not isinstance(pool, Config):
            raise ConfigError("--dry-run shows the pool that would start, and --attach starts none")
        check_job(pool, settings)
        show_dry_run(pool, address, nodes)
    try:
        summary = run_job(pool, settings, address)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume.")
        raise typer.Exit(_INTERRUPTED) from None
    print(summary)
    raise typer.Exit(_INTERRUPTED if summary.is_interrupted else int(summary.has_failed))
