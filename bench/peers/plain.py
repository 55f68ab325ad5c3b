"""One process, one loop, everything in memory."""

from collections import defaultdict
from pathlib import Path

from peers import main
from peers.functions import median_price, price_by_part, words


def count(folder: Path, output: Path) -> None:
    totals: dict[str, int] = defaultdict(int)
    with open(folder / "words.txt") as lines:
        for line in lines:
            for word, n in words(line):
                totals[word] += n
    with open(output, "w") as file:
        file.writelines(f"{word}\t{total}\n" for word, total in totals.items())


def median(folder: Path, output: Path) -> None:
    groups = defaultdict(list)
    with open(folder / "lineitem.tbl") as lines:
        for line in lines:
            for part, price in price_by_part(line):
                groups[part].append(price)
    with open(output, "w") as file:
        for part, prices in groups.items():
            file.writelines(f"{key}\t{value}\n" for key, value in median_price(part, prices))


def join(folder: Path, output: Path) -> None:
    orders = {}
    with open(folder / "orders.tbl") as lines:
        for line in lines:
            fields = line.split("|")
            orders[fields[0]] = (fields[1], fields[4])
    with open(folder / "lineitem.tbl") as lines, open(output, "w") as file:
        for line in lines:
            fields = line.split("|")
            if order := orders.get(fields[0]):
                file.write(f"{fields[0]}\t{order[0]}\t{order[1]}\t{fields[1]}\t{fields[5]}\n")


if __name__ == "__main__":
    main(count, median, join)
