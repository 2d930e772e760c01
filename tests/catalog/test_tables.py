import pytest
from hypothesis import given, strategies as st

from roofcast.catalog.errors import InputError
from roofcast.catalog.tables import open_table, to_csv


def read(folder, text, known=("name", "tokens", "us")):
    path = folder / "table.csv"
    path.write_bytes(text.encode())
    with open_table(path, known) as table:
        return [(row.text("name"), row.integer("tokens"), row.number("us")) for row in table]


@pytest.mark.parametrize(
    "text",
    [
        "name,tokens,us\na,1024,2.5\nb,,1234.5\n",
        "\ufeffName, TOKENS ,Us\r\n a , 1024 ,2.5\r\nb,,1234.5",
        "name;tokens;us\na;1.024;2,5\nb;;1.234,5\n",
        "name\ttokens\tus\na\t1\u00a0024\t2,5\nb\t\t1234,5\n",
        'name,tokens,us\na,"1,024",2.5\nb,,"1,234.5"\n',
        'name,tokens,us\na,1024,"2,5"\nb,,"1234,5"\n',
        "sep=;\nTimings, March;;\n\nus;name;tokens;\n2,5;a;1024,0;\n;;;\nus;name;tokens;\n1,2345E+03;b\n",
        '# exported\nname,tokens,us,notes\na,1024,2.5,"two\nlines"\n# a remark\nb,,1234.5,\n',
    ],
)
def test_tables_read_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == [("a", 1024, 2.5), ("b", None, 1234.5)]


def test_other_numbers_settle_which_mark_is_decimal(tmp_path):
    assert read(tmp_path, "name;us\na;1,234\nb;2,5\n")[0][2] == 1.234
    assert read(tmp_path, "name;us\na;1,234\nb;2.5\n")[0][2] == 1234
    assert read(tmp_path, "name,us\na,1.234\n")[0][2] == 1.234


def test_a_header_of_unknown_names_is_found_below_a_title(tmp_path):
    (tmp_path / "log.csv").write_text("Gateway export\n\nTime;Prompt Size;Reply\n1;2;3\n")
    with open_table(tmp_path / "log.csv") as table:
        assert table.columns == ["time", "prompt_size", "reply"]
        assert [row.line for row in table] == [4]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n \n", "empty"),
        ("name;us\na;1,234\n", "line 2: .* decimals or thousands"),
        ("name,tokens,us\na,1,2\nb,3", "line 3: .*truncated"),
        ("name,tokens,us\na,1,2,5\n", "4 cells under 3 columns"),
        ("name,us,US\na,1,2\n", "more than one column named 'us'"),
        ("name,tokens\na,1.5\n", "whole number"),
        ("name,us\na,nan\n", "not a number"),
        ("name,us\na,1e999\n", "not a number"),
        ("name,us\na,1.2.3\n", "not a number"),
    ],
)
def test_a_doubtful_table_names_its_fault(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_text_never_becomes_a_formula():
    assert to_csv(["a", "b", "c"], [{"a": "=1+1", "b": -2}]) == "a,b,c\n'=1+1,-2,\n"


@given(st.text('=+-@,;"ab ', min_size=1).map(str.strip), st.integers(0, 10**12), st.floats(1e-9, 1e12))
def test_what_is_written_reads_back(tmp_path_factory, name, tokens, us):
    text = to_csv(["name", "tokens", "us"], [{"name": name, "tokens": tokens, "us": us}])
    assert read(tmp_path_factory.mktemp("table"), text) == [(name, tokens, us)]
