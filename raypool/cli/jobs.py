"""`raypool batch`, `raypool index` and `raypool embed`."""

import json
from typing import Annotated, Any, Literal

import typer
from typer import Option

from raypool.batch.settings import DPI, Columns, Settings
from raypool.cli.common import AddressOption
from raypool.cli.dry_run import DryRun, Nodes, is_dry_run, show_dry_run
from raypool.cli.job_options import (
    AllKinds,
    Attach,
    AudioColumns,
    Concurrency,
    Dpi,
    ErrorRate,
    HeaderLine,
    IdColumn,
    ImageColumns,
    Input,
    Keep,
    MaybeWords,
    MessagesColumn,
    NoCache,
    Output,
    OutputFormat,
    PromptColumn,
    Prune,
    Retry,
    RowsPerFile,
    VideoColumns,
    running_option,
    sampling_option,
)
from raypool.cli.settings import Assignments, read_config
from raypool.config import Config
from raypool.errors import ConfigError
from raypool.vllm_compat.names import Flag

_INTERRUPTED = 130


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
        sampling_option(
            min=1,
            help="The most tokens in each answer. By default, an answer may fill the model's "
            "context.",
        ),
    ] = None,
    temperature: Annotated[
        float | None,
        sampling_option(
            min=0, help="The sampling temperature. 0 always picks the most likely token."
        ),
    ] = None,
    top_p: Annotated[
        float | None,
        sampling_option(
            min=0,
            max=1,
            help="Sample only from the most likely tokens, whose probabilities add up to this "
            "value. Has no effect at temperature 0.",
        ),
    ] = None,
    seed: Annotated[
        int | None, sampling_option(help="The random seed for sampling each answer.")
    ] = None,
    params: Annotated[
        str | None,
        sampling_option(
            metavar="JSON",
            help="Any other fields of a chat request, such as `stop` or `response_format`, as "
            "a JSON object. They apply to every row.",
        ),
    ] = None,
    max_error_rate: ErrorRate = None,
    retry_errors: Retry = False,
    retry_cut: Annotated[
        bool,
        running_option(
            "--retry-cut",
            help="When resuming a job, also redo the answers that were cut short. --max-tokens "
            "may then be higher than before.",
        ),
    ] = False,
    prune: Prune = False,
    no_cache: NoCache = False,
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
    sampling = _params(params, "answers") | {k: v for k, v in flags.items() if v is not None}
    columns = _columns(
        id_column, prompt_column, messages_column, keep, image_column, video_column, audio_column
    )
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
        keeps_cache=not no_cache,
    )
    _run(_pool(words, assignments, attach, context), settings, address, dry_run, nodes)


def index(
    context: typer.Context,
    input: Input,
    output: Output,
    words: MaybeWords = None,
    instruction: Annotated[
        str | None,
        Option(help="A system message that tells the model what the vectors are for."),
    ] = None,
    prompt: Annotated[
        str | None, Option(help="Text to put after each page, as some models expect.")
    ] = None,
    params: Annotated[
        str | None,
        Option(
            metavar="JSON",
            help="Any other fields of a request to /v1/embeddings, such as `dimensions` or "
            "`add_generation_prompt`, as a JSON object.",
        ),
    ] = None,
    id_column: IdColumn = None,
    prompt_column: PromptColumn = None,
    image_column: ImageColumns = None,
    video_column: VideoColumns = None,
    audio_column: AudioColumns = None,
    messages_column: MessagesColumn = None,
    keep: Keep = None,
    header_line: HeaderLine = None,
    dpi: Dpi = DPI,
    max_error_rate: ErrorRate = None,
    retry_errors: Retry = False,
    prune: Prune = False,
    no_cache: NoCache = False,
    rows_per_file: RowsPerFile = None,
    concurrency: Concurrency = None,
    attach: Attach = None,
    assignments: Assignments = None,
    address: AddressOption = None,
    dry_run: DryRun = False,
    nodes: Nodes = None,
) -> None:
    """Make a search vector for every page, image, clip or row of a data set.

    The model must be an embedding model. A late-interaction model gives a set of vectors for each
    page. The vectors are saved as Parquet, for a vector store to load. To resume a job that was
    interrupted, run the same command again.
    """
    columns = _columns(
        id_column, prompt_column, messages_column, keep, image_column, video_column, audio_column
    )
    running = rows_per_file, concurrency, max_error_rate, retry_errors, header_line
    if isinstance(pool := _pool(words, assignments, attach, context), Config):
        pool = pool.with_options({Flag.RUNNER: "pooling"})
    settings = Settings(
        "vectors",
        input,
        output,
        columns,
        prompt,
        _params(params, "vectors"),
        *running,
        dpi=dpi,
        all_kinds=True,
        prune=prune,
        instruction=instruction,
        keeps_cache=not no_cache,
    )
    _run(pool, settings, address, dry_run, nodes)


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
    """Store the vision tower's output for every image, page and clip, for a pool's cache.

    These embeddings are the language model's input, and are not vectors for search. For those, use
    `raypool index`. The embeddings are saved as Parquet. A pool loads them into its cache if its
    config names the output folder in `cache.preload`. To resume a job that was interrupted, run
    the same command again.
    """
    columns = _columns(
        id_column, None, messages_column, keep, image_column, video_column, audio_column
    )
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


def _columns(
    id: str | None,
    prompt: str | None,
    messages: str | None,
    keep: list[str] | None,
    image: list[str] | None,
    video: list[str] | None,
    audio: list[str] | None,
) -> Columns:
    return Columns(
        id=id,
        prompt=prompt,
        messages=messages,
        keep=tuple(keep or ()),
        image=tuple(image or ()),
        video=tuple(video or ()),
        audio=tuple(audio or ()),
    )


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


def _params(text: str | None, kind: Literal["answers", "vectors"]) -> dict[str, Any]:
    if text is None:
        return {}
    try:
        params = json.loads(text)
        if not isinstance(params, dict):
            raise ValueError("expected an object")
        from raypool.vllm_compat.flags import check_chat_params, check_vector_params

        (check_chat_params if kind == "answers" else check_vector_params)(params)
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
