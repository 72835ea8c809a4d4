"""How the translator says that it cannot express a node."""


class Untranslatable(Exception):
    """Carries the reason. The node then runs on the program's own CPU backend."""


def decline_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Untranslatable(reason)
