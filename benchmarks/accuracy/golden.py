"""Writes the forecast of every published run to forecasts.csv, so that a change of the model shows as a diff."""

from pathlib import Path

from runs import METRICS, Runs

GOLDEN = Path(__file__).with_name("forecasts.csv")
TABLES = "runs.csv", "techniques.csv"
HEADER = ",".join(["table", "line", "group", *METRICS])


def line(table, index):
    run = Runs(table).all[index]
    figures = (f"{float(f'{figure:.4g}'):g}" for figure in run.forecast({}))
    return ",".join([table, str(index + 2), run.row["group"].replace(",", ""), *figures])


def lines():
    return [line(table, index) for table in TABLES for index in range(len(Runs(table).all))]


if __name__ == "__main__":
    GOLDEN.write_text("\n".join([HEADER, *lines()]) + "\n")
