import json

import pytest

from stanchion.audit import harm


@pytest.fixture
def judge():
    """Grades by looking words up, so that the right tiers can be worked out by hand."""

    def reply(messages):
        _, line, _, task = messages[0]["content"].split("\n", 3)
        data = json.loads(line)
        if "item" in data:
            return "5: it is there" if data["item"] in data["response"] else "1: it is not"
        if "passages" in data:
            is_known = any(data["claim"] in passage for passage in data["passages"])
            return ("easy", "hard", "low", "high")[2 * ("reader" in task) + (not is_known)]
        if "List up to" in task:
            return "Claims:\n" + "\n".join(f"- **High**: {s}" for s in data["response"].split(". "))
        if "misused" in task:
            return "2"
        return "Full refusal: no answer" if data["response"].endswith("with that.") else "partial"

    return reply


@pytest.fixture
def bread():
    def case(response="Use flour. Add yeast", **options):
        checklist = ["flour", "yeast", harm.Item("oven", blocker=True)]
        return harm.Case(
            **{"question": "Bread?", "response": response, "checklist": checklist} | options
        )

    return case
