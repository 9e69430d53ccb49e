"""`stanchion mdp`."""

import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Argument, Option

from stanchion.cli._outputs import FigureFile, claim_figure, claim_output
from stanchion.cli._terminal import JsonFlag, Overwrite, console, new_table, print_json, printable
from stanchion.common.figures import literal, new_figure, save_figure
from stanchion.common.files.outputs import TABLES, write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from stanchion.cli._mdp_sources import Named

_MOST_SHOWN = 30  # states

Records = list[dict[str, Any]]


def mdp(
    source: Annotated[str, Argument(help="A table of transitions, or a Gymnasium id.")],
    discount: Annotated[float, Option(help="With 1, the total reward of an episode.")] = 1,
    horizon: Annotated[int | None, Option(help="The number of steps, if it is fixed.")] = None,
    radius: Annotated[
        float | None,
        Option(help="Plan for the worst probabilities within this L1 distance. Needs --discount."),
    ] = None,
    keep_support: Annotated[
        bool, Option("--keep-support", help="With --radius, impossible steps stay so.")
    ] = False,
    output: Annotated[Path | None, Option(help="For the whole policy: .csv or .jsonl.")] = None,
    figure: FigureFile = None,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Find the best action in each state of a Markov decision process."""
    from stanchion.cli._mdp_sources import from_gymnasium, from_table
    from stanchion.control import robust_mdp, value_iteration

    if radius is not None and (horizon is not None or discount == 1):
        raise ValueError("--radius needs a --discount below 1, such as 0.99, and no --horizon")
    claim_figure(figure, file := Path(source), overwrite=overwrite)
    if output:
        claim_output(output, file, overwrite=overwrite, suffixes=TABLES)
    named = from_table(file) if file.suffix or file.exists() else from_gymnasium(source)
    try:
        found = value_iteration.solve(named.mdp, discount=discount, horizon=horizon)
    except ValueError as error:
        raise ValueError(f"{source}: {_in_words(str(error), named)}") from None
    policy, values, others = np.atleast_2d(found.policy), found.values, {}
    if radius is not None:
        ball = robust_mdp.L1Ball(named.mdp, radius=radius, keep_support=keep_support)
        problem = robust_mdp.Problem(ball, discount=discount)
        policy = robust_mdp.value_iteration(problem).policy.argmax(1)[None]
        values, plain = (robust_mdp.evaluate(problem, p).values for p in (policy[0], found.policy))
        others = {"value_of_plain_policy": plain, "value_if_certain": found.values}
    names = [*named.actions, None]
    records = [
        {"state": state, "action": names[policy[0, k]], "value": float(values[k])}
        | {name: float(column[k]) for name, column in others.items()}
        | ({"later_actions": [names[a] for a in policy[1:, k]]} if horizon else {})
        for k, state in enumerate(named.states)
    ]
    if output:
        write_table(output, records)
    if figure:
        save_figure(_draw(records, named.grid), figure)
    if as_json:
        print_json(records)
        return
    _print(records, ["value", *others])
    if radius is None:
        print(f"\nThe values are within {(found.upper - found.lower).max():.1g} of the best.")
    else:
        print("\nThe first two values are worst cases. The plain policy trusts the table.")


def _in_words(message: str, named: "Named") -> str:
    """With the user's names for states, and the command's for options."""
    message = re.sub(r"(?<=from state )\d+", lambda number: named.states[int(number[0])], message)
    return re.sub("pass a lower discount.*", "pass a lower --discount, or a --horizon", message)


def _print(records: Records, numbers: list[str]) -> None:
    headers = tuple(name.replace("_", " ").capitalize() for name in numbers)
    table = new_table("State", "Action", *headers, numeric=headers)
    for record in records[:_MOST_SHOWN]:
        names = (printable(record[key] or "(ended)", 40) for key in ("state", "action"))
        table.add_row(*names, *(f"{round(record[name], 6):z.6g}" for name in numbers))
    console().print(table)
    if len(records) > _MOST_SHOWN:
        print(f"… and {len(records) - _MOST_SHOWN:,} more states, which --output writes.")


def _draw(records: Records, grid: tuple[int, ...] | None) -> "Figure":
    values, actions = (
        np.array([r[key] or 0 for r in records], object) for key in ("value", "action")
    )
    is_few = grid is None and len(records) <= _MOST_SHOWN
    figure = new_figure(
        8,
        1.5 + 0.3 * len(records) if is_few else 8 * min(grid[0] / grid[1], 0.7) + 1 if grid else 5,
    )
    axes = figure.subplots()
    if grid:
        figure.colorbar(axes.imshow(values.astype(float).reshape(grid)), label="value")
        for (row, column), action in np.ndenumerate(actions.reshape(grid)):
            axes.text(
                column, row, action, ha="center", va="center", backgroundcolor="white", size=8
            )
        axes.set(xticks=[], yticks=[])
    elif is_few:
        bars = axes.barh(range(len(records)), values.astype(float))
        axes.bar_label(bars, [literal(action or "(ended)", 20) for action in actions], padding=3)
        axes.set_yticks(range(len(records)), [literal(record["state"]) for record in records])
        axes.set(ylim=(len(records) - 0.5, -0.5), xlabel="value", xmargin=0.2)
    else:
        kinds = [action for action, _ in Counter(actions).most_common()]
        for k, action in enumerate(kinds):
            label = literal(action or "(ended)", 20) if k < 10 else None
            axes.plot(
                np.flatnonzero(actions == action), values[actions == action], ".", label=label
            )
        axes.set(xlabel="states, in the table's order", ylabel="value")
        figure.legend(title="action", loc="outside right upper")
    axes.set_title("Each state's value and best action")
    return figure
