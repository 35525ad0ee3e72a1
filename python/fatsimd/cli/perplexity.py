import argparse
from dataclasses import asdict

from fatsimd.cli.common import add_model_options, open_engine, print_json, progress_bar
from fatsimd.core.text_files import read_text
from fatsimd.llm.jobs.perplexity import perplexity
from fatsimd.llm.model import Model


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="plain text in UTF-8 or UTF-16, or - for standard input")
    parser.add_argument(
        "--window", metavar="N", type=int, default=512, help="tokens (default: 512, as llama.cpp)"
    )
    parser.add_argument("--json", action="store_true")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    text = read_text(arguments.file)
    model = Model(open_engine(arguments))
    with progress_bar("Scoring") as progress:
        result = perplexity(model, text, arguments.window, progress)
    if arguments.json:
        print_json(asdict(result))
        return
    error = "" if result.standard_error is None else f" +/- {result.standard_error:.4f}"
    extent = f"{result.scored_tokens} tokens scored, of {result.windows} x {result.window}"
    print(f"perplexity {result.perplexity:.4f}{error} ({extent})")
