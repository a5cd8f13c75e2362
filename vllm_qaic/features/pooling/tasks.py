"""The tasks of a pooling engine."""

TOKEN_TASKS = ("token_embed", "token_classify")
CLASSIFYING_TASKS = ("classify", "token_classify")


def offered_tasks(task: str, possible: tuple[str, ...]) -> tuple[str, ...]:
    """The tasks to report to vLLM: the same head's for whole texts and for tokens.

    vLLM serves the engine's, and names the setting to whoever asks for the other.
    """
    pair = CLASSIFYING_TASKS if task in CLASSIFYING_TASKS else ("embed", "token_embed")
    return tuple(name for name in pair if name == task or name in possible)


def advice_for_task(asked: str, task: str, possible: tuple[str, ...]) -> str:
    """What to tell a caller who has asked an engine of one task for another."""
    if asked not in possible:
        return f"The model has no head for {asked}. Ask for this engine's task, {task}."
    return (
        f"This engine's task is {task}. For {asked}, start it with "
        f'PoolerConfig(task="{asked}"), or --pooler-config.task {asked}.'
    )
