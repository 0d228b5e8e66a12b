def register() -> list[object]:
    return []
