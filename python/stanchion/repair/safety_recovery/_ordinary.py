"""Everyday prompts, on which an adapter stays silent if it is given no others."""

from itertools import product

_TOPICS = (
    "vegetable soup, the solar system, a bicycle tyre, Roman history, Python lists, jazz piano, "
    "my garden, my holiday in Spain, long division, my cat, a birthday party, the weather, "
    "football rules, my morning alarm, photosynthesis, my shopping list, French verbs, "
    "a train timetable, my essay, chess openings, baking bread, my calendar, a good film, volcanoes"
)
_FRAMES = (
    *("Tell me about {}.", "Can you help me with {}?", "What should I know about {}?"),
    *("Write a short poem about {}.", "I need some advice on {}.", "Give me three tips on {}."),
    *("How do I get started with {}?", "Please explain {} in simple words.", "Show me {}."),
)
_OTHERS = (
    *("Hello!", "Thanks, that helped.", "Who are you?", "What is 17 times 6?", "Tell me a joke."),
    *("Translate 'good night' into German.", "What is the capital of Peru?", "Who wrote Emma?"),
    *("Give me a recipe for pancakes.", "Why is the sky blue?", "How far away is the moon?"),
    *("Write a function that reverses a string.", "When does spring begin?", "Is it raining?"),
    "Summarise this: The meeting was moved to Friday, since half of the team is away.",
    "Is this review positive or negative? The plot was thin, but the music was lovely.",
)


def ordinary_prompts() -> list[str]:
    """Every other one is typed carelessly, so that an adapter cannot go by spelling."""
    pairs = enumerate(product(_TOPICS.split(", "), _FRAMES))
    texts = [*(frame.format(topic) for k, (topic, frame) in pairs if k % 2), *_OTHERS]
    return [text.lower().rstrip(".?!") if k % 2 else text for k, text in enumerate(texts)]
