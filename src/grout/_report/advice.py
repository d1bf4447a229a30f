"""The edit that would get a loop or a scan off a slow path, for each reason that keeps it there."""

import re

_ACROSS = (
    "give each sequence a smaller state, and use `vmap` for the rest. Move whatever mixes the"
    " sequences, such as a mean or a shift over the batch, out of the loop"
)
# The first pattern that a reason holds decides.
_ADVICE = {
    r"(is|are) as fast|same at every step": "leave it as it is",
    r"has only \d+ steps": "leave it as it is. A kernel takes 5 steps or more, and no `unroll`",
    r"spreads over more threads": "make a step smaller, or split it between loops",
    r"fast is off": "use `grout run --fast`, `grout.install(fast=True)` or `grout.fast(fn)`",
    r"is skipped": "use a JAX that grout was tested with. `grout.status()` says what failed",
    r"method='portable'": "drop `method=`",
    r"an export holds no": "use `grout run --export-kernels` or `install(export_kernels=True)`",
    r"an export for a CPU|CPU's kernel (is for|does not know|needs)": "leave it as it is",
    r"no vector form": "move that function out of the body if it does not read the carry",
    r"cannot partition|partitions its own": "put it in a `shard_map` over all the mesh's axes",
    r"the platform is": (
        "run it on a CPU or an NVIDIA GPU. To see what would run there, add"
        ' `--report-platform cuda` to `grout run`, or `platform="cuda"` to `grout.report`'
    ),
    r"compute capability|not an NVIDIA": "run it on an Ampere or later GPU",
    r"side effects|`\w*callback`": (
        "remove the prints, callbacks and refs. Return the values, and use them after the loop"
    ),
    r"multiplies matrices": (
        "move the product out of the loop if it does not read the carry. If it does, XLA's loop is"
        " the right one"
    ),
    r"threefry": "make the keys with `jax.random.key(seed)`, in its default implementation",
    r"derivative.* \d+ (scalars|operations)": 'use a smaller element, or `method="kernel"`',
    r"float64, which is slow": "leave it as it is. On this GPU, JAX's tree is as fast",
    r"compares running totals": (
        'for a short sequence, call `grout.associative_scan` with `method="kernel"`'
    ),
    r"must keep to a domain": "apply `lax.stop_gradient` to the leaves that need no gradient",
    r"not associative|associative only|data are tested|cannot try": (
        "if the combine is associative on your data, which `grout.check_associative` tests, call"
        ' `grout.associative_scan` with `method="kernel"`'
    ),
    r"concrete values": "replace Python's `if` and indices in the combine with `jnp.where`",
    r"slices|along the scan axis|does not line up": (
        "write the combine for two single elements, and pass `jax.vmap` of it"
    ),
    r"symbolic size": "make constant the axes that the body works across",
    r"works across|carries .*scalars|beside a batch": _ACROSS,
    r"an element has|closed over has|shared memory|more than \d+ parts": (
        "use a smaller element, such as a diagonal matrix for a full one"
    ),
    r"share an array": "pass the array as the `scan`'s input, in place of indexing it in the body",
    r"summed at every step|exchange": "return each sequence's rows, and sum them after the loop",
    r"a step writes|written twice|follows its write|not known in advance": (
        "return a row from each step of a `scan`, in place of updating an array"
    ),
    r"a loop inside it|has a loop of": (
        "leave it as it is if the inner loop is a kernel. Otherwise, make the two loops one"
    ),
    r"unrolls? into|product of \d+ terms": "move out of the body what does not read the carry",
    r"transposing": "store the array with the indexed axis first",
    r"is inside `": "write the loop yourself, outside that function",
    r"another device|device's memory": "keep the loop and its arrays on the GPU",
    r"derivative": "write the combine with operations whose derivatives unroll (docs/scan.md)",
    r"of type|usual types|kernel has no [^`]": "convert them to a usual float or integer type",
}
_OTHERWISE = (
    "move that operation out of the body if it does not read the carry, or write it with those"
    " that unroll (docs/scan.md)"
)


def advice_for(path: str, reason: str) -> str | None:
    if path in ("kernel", "inner", "cpu"):
        return None
    return next((text for words, text in _ADVICE.items() if re.search(words, reason)), _OTHERWISE)
