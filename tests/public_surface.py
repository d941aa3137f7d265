"""The public names with their parameters, and the commands with their flags.

At a release, store `json.dumps(surface())` in fixtures/, from that release's code, without the
names that its manual does not show.
"""

import inspect

import workbench as wb
from workbench.cli import _parser


def surface():
    run = wb.random.bits(4, seed=0, runner="emulator")
    modules = (wb, wb.random, wb.reduce, wb.fabric, wb.validation, wb.plot)
    found = {
        f"{module.__name__}.{name}": parameters(getattr(module, name))
        for module in modules
        for name in module.__all__
    }
    results = {
        "run": run,
        "trace": run.trace,
        "instruction": run.trace[0],
        "region": run.trace[0].writes[0],
        "timeline": run.timeline,
        "finding": wb.Finding("code", "error", "message"),
    }
    for label, result in results.items():
        members = (name for name in dir(result) if not name.startswith("_"))
        found |= {f"{label}.{name}": parameters(getattr(result, name)) for name in members}
    (commands,) = (action.choices for action in _parser()._actions if action.choices)
    for name, command in commands.items():
        flags = (flag for action in command._actions for flag in action.option_strings)
        found |= {f"workbench {name} {flag}": [] for flag in flags}
    return found


def parameters(value):
    """Each as `name`, `name=default`, `*name` or `**name`; keyword-only ones start with a colon."""
    if not callable(value) or inspect.isbuiltin(value):
        return []
    try:
        listed = inspect.signature(value).parameters.values()
    except ValueError:
        return []
    bare = (parameter.replace(annotation=parameter.empty) for parameter in listed)
    return [":" * (p.kind is p.KEYWORD_ONLY) + str(p) for p in bare]
