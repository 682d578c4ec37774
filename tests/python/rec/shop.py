"""Generated events with a planted pattern: an item is mostly followed by the seventh after it."""

import random

from plait import rec

ITEMS = 60
SMALL = rec.Settings(dim=16, heads=2, max_length=12, batch_size=128, negatives=20, lr=0.02, dropout=0.1, epochs=6)
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in vars(SMALL).items()]


def name(item):
    return f"{item:03}"


def follower(item):
    return name((int(item) + 7) % ITEMS)


def events(users=120, seed=0):
    """Rows of user, item and seconds, with the users mixed together."""
    r, rows = random.Random(seed), []
    for user in range(users):
        item, time = name(r.randrange(ITEMS)), 1_700_000_000 + r.randrange(10**6)
        for _ in range(r.choice([1, 2, 5, 8, 14, 30])):
            rows.append((f"u{user}", item, time))
            item, time = (
                follower(item) if r.random() < 0.9 else name(r.randrange(ITEMS)),
                time + 60 * r.randrange(1, 3000),
            )
    return sorted(rows, key=lambda row: row[2])


def write(path, rows):
    path.write_text("user,item,time\n" + "".join(f"{user},{item},{time}\n" for user, item, time in rows))
    return path


def histories(rows):
    by_user = {}
    for user, item, _ in rows:
        by_user.setdefault(user, []).append(item)
    return by_user
