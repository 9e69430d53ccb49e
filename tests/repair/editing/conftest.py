import pytest


@pytest.fixture
def make_editor(small_model, small_tokenizer, ordinary_text):
    from stanchion.repair.editing import Descent, Editor

    def make(model=None, **options):
        defaults = {"tokenizer": small_tokenizer, "text": ordinary_text, "cache": False}
        defaults |= {"descent": Descent(max_steps=3), "grow": False}
        return Editor(small_model() if model is None else model, **defaults | options)

    return make


@pytest.fixture
def change_of():
    """All of an editor's changes to its model, as one vector."""
    from torch.nn.utils import parameters_to_vector

    def change(editor):
        with editor.disabled():
            base = parameters_to_vector(editor.model.parameters()).double()
        return (parameters_to_vector(editor.model.parameters()).double() - base).detach()

    return change
