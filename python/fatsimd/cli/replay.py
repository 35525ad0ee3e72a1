import argparse
import json
import sys
from typing import Any

from fatsimd._errors import FileError
from fatsimd.cli.generation import decoded, read_prompt
from fatsimd.core.text_files import read_text, source_name
from fatsimd.llm.jobs.replay import check_receipt, replay


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("receipt", metavar="RECEIPT", help="a JSON file, or - for standard input")
    parser.add_argument("-m", "--model", help="where the model is, if not where the receipt says")
    parser.add_argument("--threads", metavar="N", type=int, help="default: the physical performance cores")
    section = parser.add_argument_group("if the receipt does not hold the prompt")
    group = section.add_mutually_exclusive_group()
    group.add_argument("--prompt", metavar="TEXT")
    group.add_argument("--prompt-file", metavar="FILE", help="a text")
    group.add_argument(
        "--prompt-json", metavar="FILE", help='a list of ids or of messages, or {"messages", "variables"}'
    )


def run(arguments: argparse.Namespace) -> int:
    receipt = _read_json(arguments.receipt)
    if isinstance(receipt, dict) and "schema" not in receipt:  # a server's response that holds its receipt
        receipt = receipt.get("receipt")
    check_receipt(source_name(arguments.receipt), receipt)
    prompt = None if arguments.prompt is None else decoded(arguments.prompt)
    if arguments.prompt_file:
        prompt = read_prompt(arguments.prompt_file, receipt["input"]["kind"] == "chat")
    if arguments.prompt_json:
        prompt = _read_json(arguments.prompt_json)
    result = replay(receipt, prompt, arguments.model, arguments.threads)
    for difference in result.inputs:
        print(f"different: {difference.what}, {difference.recorded} then and {difference.now} now")
    if result.inputs:
        print(f"The output is {'different' if result.output else 'the same nevertheless'}.")
    elif result.output:
        print("different: the output, though no input is")
        print("Unless the receipt was edited, that is a fault: run `fatsimd verify`.", file=sys.stderr)
    else:
        print("identical")
        tokens, now = len(result.generation.tokens), result.generation.receipt["isa"]
        print(f"{tokens} tokens, made on {receipt.get('isa')} and again on {now}", file=sys.stderr)
    return int(bool(result.inputs or result.output))


def _read_json(source: str) -> Any:
    try:
        return json.loads(read_text(source))
    except json.JSONDecodeError as error:
        raise FileError(f"{source_name(source)}: line {error.lineno} is not JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"{source_name(source)}: is not usable JSON: {error!s:.100}") from None
