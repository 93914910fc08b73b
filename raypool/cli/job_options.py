"""The options that the commands for jobs share."""

from functools import partial
from typing import Annotated, Literal

import typer
from typer import Option

from raypool.batch.settings import ERROR_RATE, ERROR_SAMPLE
from raypool.cli.settings import WORDS

# One kind of option for each panel of `--help`.
column_option = partial(Option, metavar="NAME", rich_help_panel="Columns")
sampling_option = partial(Option, rich_help_panel="Sampling (greedy by default)")
running_option = partial(Option, rich_help_panel="Running")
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
    column_option(help="The column that holds each row's id. By default, `id` or `custom_id`."),
]
PromptColumn = Annotated[
    str | None,
    column_option(help="The column that holds each row's prompt. By default, `prompt`."),
]
MessagesColumn = Annotated[
    str | None,
    column_option(help="The column that holds each row's chat messages. By default, `messages`."),
]
ImageColumns = Annotated[
    list[str] | None,
    column_option(
        help="A column of images, as paths, URLs, bytes or base64. Repeat the flag for "
        "several columns. By default, `image` or `images`."
    ),
]
VideoColumns = Annotated[
    list[str] | None,
    column_option(
        help="A column of videos. Repeat the flag for several columns. By default, `video` "
        "or `videos`, if there are no images."
    ),
]
AudioColumns = Annotated[
    list[str] | None,
    column_option(
        help="A column of audio clips. Repeat the flag for several columns. By default, "
        "`audio` or `audios`, if there are no images."
    ),
]
Keep = Annotated[
    list[str] | None,
    column_option(
        help="An input column to copy to the output. Repeat the flag for several columns."
    ),
]
HeaderLine = Annotated[
    int | None,
    column_option(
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
    running_option(
        metavar="NAME",
        help="Use the running pool with this name, and its cache, instead of starting a "
        "pool. A pool is named `default` unless its config sets `name`.",
    ),
]
ErrorRate = Annotated[
    float | None,
    running_option(
        min=0,
        max=1,
        help="Stop the job if more than this share of its rows fail.",
        show_default=f"{ERROR_RATE}, once {ERROR_SAMPLE} rows are done",
    ),
]
Retry = Annotated[
    bool,
    running_option(
        "--retry-errors", help="When resuming a job, also process the rows that failed before."
    ),
]
Prune = Annotated[
    bool,
    running_option(
        "--prune",
        help="Delete the output's rows that are no longer in the input. By default they stay, "
        "with `in_input` set to false.",
    ),
]
RowsPerFile = Annotated[
    int | None,
    running_option(
        min=1,
        help="How many input rows go into each output file. A job that is killed loses "
        "only its unfinished files, so smaller files lose less work. By default, this "
        "depends on the size of the input.",
    ),
]
Concurrency = Annotated[
    int | None,
    running_option(
        min=1,
        help="How many rows are processed at once. By default, this depends on the size of "
        "the pool.",
    ),
]
NoCache = Annotated[
    bool,
    running_option(
        "--no-cache",
        help="Keep none of the job's media in the pool's cache. Use it for pages that will not "
        "come again, so that they evict nothing from a running pool.",
    ),
]
