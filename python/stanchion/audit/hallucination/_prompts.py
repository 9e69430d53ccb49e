"""How the detector asks its questions."""

from stanchion.common.lm.messages import Conversation

_SHORT_ANSWER_INSTRUCTION = "Answer each question in as few words as possible."
_SHORT_ANSWER_EXAMPLES = [
    ("Which planet is closest to the Sun?", "Mercury"),
    ("What do bees collect from flowers to make honey?", "nectar"),
    ("Who wrote Pride and Prejudice?", "Jane Austen"),
]


def conversation(question: str, context: str | None, instruction: str | None) -> Conversation:
    """Without an instruction, a built-in one and three examples ask for a short answer.

    The instruction opens the first user message, since some templates refuse a system message.
    """
    examples = _SHORT_ANSWER_EXAMPLES if instruction is None else []
    texts = [text for example in examples for text in example]
    texts.append(f"{context}\n\n{question}" if context else question)
    opening = _SHORT_ANSWER_INSTRUCTION if instruction is None else instruction
    texts[0] = f"{opening}\n\n{texts[0]}".strip()
    return [{"role": ("user", "assistant")[k % 2], "content": t} for k, t in enumerate(texts)]
