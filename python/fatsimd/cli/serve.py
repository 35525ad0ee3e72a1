import argparse
import os
import sys
from dataclasses import fields

from fatsimd.cli.common import add_model_options, open_engine
from fatsimd.server.http.config import ServerConfig

_ADDRESS = (
    ("host", "HOST", str, "0.0.0.0 is every network (default: %(default)s)"),
    ("port", "PORT", int, "0 is any free one (default: %(default)s)"),
    ("api_key", "KEY", str, "default: FATSIMD_API_KEY, which `ps` does not show"),
)
_LIMITS = (
    ("slots", "N", int, "answers that run together (default: %(default)s)"),
    ("queue", "N", int, "answers that may wait; more get a 429 (default: %(default)s)"),
    ("kv_memory", "MIB", float, "for the KV cache (default: half of the free memory, at most 8192)"),
    ("max_body", "MIB", float, "default: 1, and 32 bytes for each token of the context"),
    ("timeout", "SECONDS", float, "for a whole request (default: %(default)s)"),
    ("drain", "SECONDS", float, "for open requests after SIGTERM or Ctrl-C (default: %(default)s)"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--name", help="the model's name in the API; requests for another are then refused")
    parser.add_argument(
        "--no-speculate", dest="speculate", action="store_false", help="no drafts by prompt look-up"
    )
    access, limits = map(parser.add_argument_group, ("access", "limits"))
    for group, flags in (access, _ADDRESS), (limits, _LIMITS):
        for name, metavar, kind, summary in flags:
            flag, default = "--" + name.replace("_", "-"), getattr(ServerConfig, name)
            group.add_argument(flag, metavar=metavar, type=kind, default=default, help=summary)
    for flag, metavar, summary in (
        ("--allow-host", "NAME", "a further name by which clients reach the server"),
        ("--allow-origin", "ORIGIN", "a web site whose pages may call it"),
    ):
        access.add_argument(flag, metavar=metavar, action="append", default=[], help=f"{summary}, or *")
    group = parser.add_argument_group("profile")
    group.add_argument("--replan", action="store_true", help="test other plans live, and keep faster ones")
    group.add_argument("--store-profile", action="store_true", help="at the end, for `fatsimd tune`")
    group.add_argument("--no-profile", dest="profile", action="store_false", help="do not sample the work")


def run(arguments: argparse.Namespace) -> None:
    given = {field.name: getattr(arguments, field.name) for field in fields(ServerConfig)}
    given |= {name: tuple(given[name]) for name in ("allow_host", "allow_origin")}
    if arguments.api_key is None:
        given["api_key"] = os.environ.get("FATSIMD_API_KEY")
    config = ServerConfig(**given)

    from fatsimd.server.app import serve

    serve(config, lambda: open_engine(arguments), lambda line: print(line, file=sys.stderr, flush=True))
