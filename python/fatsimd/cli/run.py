import argparse
import json
import sys
from pathlib import Path

from fatsimd._errors import ArgumentError
from fatsimd.cli import generation
from fatsimd.cli.common import Loader, add_model_options, check_writable, open_engine, write_file
from fatsimd.llm.model import Model


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "prompt", metavar="PROMPT", nargs="?", help="last and after `--`, if it starts with a dash"
    )
    source.add_argument("-f", "--prompt-file", metavar="FILE", help="holds the prompt; - is standard input")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--receipt", metavar="FILE", type=Path, help="write what ran, and why, as JSON")
    parser.add_argument("--record-prompt", action="store_true", help="put the prompt in the receipt too")
    add_model_options(parser)
    generation.add_options(parser, 512)


def run(arguments: argparse.Namespace, load: Loader = open_engine) -> None:
    options = generation.options_of(arguments)
    if arguments.raw and arguments.system is not None:
        raise ArgumentError("--system needs the chat template; leave out --raw")
    if arguments.record_prompt and not arguments.receipt:
        raise ArgumentError("--record-prompt puts the prompt in a receipt; add --receipt FILE")
    if arguments.receipt:
        check_writable(arguments.receipt)
    if arguments.prompt_file is None:
        text = generation.decoded(arguments.prompt)
    else:
        text = generation.read_prompt(arguments.prompt_file, not arguments.raw)
    model = Model(load(arguments))
    messages = [*generation.first_messages(arguments), {"role": "user", "content": text}]
    prompt = text if arguments.raw else model.chat_prompt(messages, date=arguments.date)
    stream = model.stream(prompt, **options)
    for piece in stream:
        print(piece, end="", flush=True)
    print(flush=True)
    result = stream.finish()
    if arguments.receipt:
        write_file(arguments.receipt, json.dumps(result.receipt, indent=2) + "\n")
    print(generation.summary(result), file=sys.stderr)
