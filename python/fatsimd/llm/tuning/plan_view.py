"""A model's plan, as the server shows it."""

from collections import Counter
from typing import Any, get_args

from fatsimd import _native
from fatsimd.llm.graph.network import Network, PlanSet
from fatsimd.tuning.settings import Setting, Shape, operation_of, settings_for
from fatsimd.tuning.store import describe


def describe_plan(network: Network, plans: PlanSet) -> dict[str, Any]:
    """The kernels are those that the next batch would get. Receipts show the ones that did run."""
    info = _native.info()
    sites = Counter(operation.site for operation in network.graph.operations)

    def kernel(site: str, shape: Shape) -> str:
        """As the library selects: the widest usable one that is no wider than the one requested."""
        requested = settings_for(plans.tuning, shape).get(site, Setting()).isa
        chosen = ""
        for row in info["kernels"]:  # an operation's variants come narrowest first
            if row["name"] != f"{operation_of(site)}.{row['isa']}":
                continue
            needs_request = row["isa"] in _native.constants().by_request
            if row["usable"] and (not needs_request or (row["isa"] == requested and shape == "tile")):
                chosen = row["name"]
            if row["isa"] == requested:
                break
        return chosen

    return {
        "threads": network.threads or info["threads"],
        "batch": network.batch,
        "operations": [
            {"site": site, "count": count, "kernels": {each: kernel(site, each) for each in get_args(Shape)}}
            for site, count in sites.items()
        ],
        "choices": describe(plans.tuning),
    }
