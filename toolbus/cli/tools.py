"""toolbus tools"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolbus.cli.failures import FAILED
from toolbus.cli.identity import HOW, Identity, described, identified
from toolbus.cli.output import Json, cell, note, say, show
from toolbus.cli.remote import ask

if TYPE_CHECKING:
    from toolbus_executor.tools import Tool

app = typer.Typer(
    help="List the fleet's tools, or check a toolbox.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)


@app.command("list", epilog=HOW)
@identified
def list_tools(identity: Identity, as_json: Json = False) -> None:
    """List the tools that a session may call now. --json has their schemas too."""
    session = identity.session("agent")
    tools = [asdict(tool) for tool in ask(session, lambda client: client.run(session).catalog())]
    if as_json:
        show(tools, True)
        return
    for tool in tools:
        tool["arguments"] = ", ".join(tool["schema"].get("properties", ()))
        tool["description"] = tool["description"].partition("\n")[0]
    show(tools, False, ("name", "effect", "arguments", "description"))
    note(f"These are the tools for {described(session)}.")


@app.command()
def check(
    target: Annotated[str, typer.Argument(metavar="MODULE:TOOLBOX", help="Such as shop.tools:tools.")],
    as_json: Json = False,
) -> None:
    """Print each tool's effect, roles, approval, limits and hosts, and flag loose schemas.

    It imports the toolbox and connects to nothing. Exits with 1 if anything is flagged.
    """
    from toolbus.serving import load_toolbox

    toolbox = load_toolbox(target)
    toolbox.check_returns()
    tools = [_policy(tool) for tool in toolbox.tools.values()]
    findings = [f"{tool['name']}: {finding}" for tool in tools for finding in tool["findings"]]
    if as_json:
        show(tools, True)
    else:
        show(list(map(_row, tools)), False, empty="It has no tools.", limit=0)
        for line in ["", *(findings or ["No schema is loose."])]:
            say(cell(line, 0))
    if findings:
        raise typer.Exit(FAILED)


def _policy(tool: Tool) -> dict[str, Any]:
    approval = tool.approval and {
        "roles": list(tool.approval.roles),
        "always": tool.approval.when is None,
        "by_requester": tool.approval.by_requester,
        "expires": tool.approval.patience / 1000,
    }
    rates = [
        {"calls": rate.calls, "per": rate.rule("")["per"] / 1000, "by": rate.by, "all_tools": shared}
        for shared, some in ((False, tool.rate), (True, tool.fleet_rate))
        for rate in some
    ]
    plain = ("name", "effect", "timeout", "max_result_chars", "concurrency", "untrusted", "allow_untrusted")
    return {
        **{name: getattr(tool, name) for name in plain},
        "roles": sorted(tool.roles),
        "authorize": tool.authorize is not None,
        "approval": approval,
        "rates": rates,
        "hosts": list(tool.hosts),
        "secrets": list(tool.secrets),
        "findings": _findings(tool),
    }


def _findings(tool: Tool) -> list[str]:
    if tool.unavailable:
        return ["is disabled, since it has no pin that fits; run `toolbus mcp accept`"]
    return [*(() if tool.description.strip() else ["has no description"]), *tool.arguments.looseness()]


def _row(tool: dict[str, Any]) -> dict[str, str]:
    limits = [f"{tool['timeout']:g} s", f"{tool['max_result_chars']} chars"]
    if tool["concurrency"]:
        limits.append(f"{tool['concurrency']} at once")
    limits += [
        f"{rate['calls']} in {rate['per']:g} s by {rate['by']}" + " (all tools)" * rate["all_tools"]
        for rate in tool["rates"]
    ]
    approval = "-"
    if rule := tool["approval"]:
        approval = (
            f"{'always' if rule['always'] else 'sometimes'}: {', '.join(rule['roles']) or 'any approver'}"
        )
    return {
        "tool": tool["name"],
        "effect": tool["effect"] + " (untrusted)" * tool["untrusted"],
        "roles": (", ".join(tool["roles"]) or "anyone") + " + authorize" * tool["authorize"],
        "approval": approval,
        "limits": ", ".join(limits),
        "hosts": ", ".join(tool["hosts"]) or "-",
    }
