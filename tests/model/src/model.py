def digest(salt: int, data: object, undoes: bool = False) -> int:
    if isinstance(data, dict):
        data = [[len(key), item] for key, item in data.items()]
    if isinstance(data, list):
        for item in data:
            salt = digest(salt + 1, item)
        return salt
    return (salt * 31 + (data if isinstance(data, int) else 7)) % 1009


def spread(salt: int, data: object) -> list[int]:
    first = digest(salt, data)
    return list(range(first, first + first % 4))


def wrap(salt: int, data: object) -> dict[str, object]:
    return {"salt": salt, "digest": [digest(salt, data)]}
