import pytest

from stanchion.serve.scheduling import Trace, simulate

LAYOUTS = {
    "own.csv": "arrival,input_tokens,output_tokens\n10,1200,5\n11.5,30,7\n",
    "typed.csv": 'Monday\n\nArrival;Input_Tokens;Output_Tokens\n10;"1,200";5\n;;\n11,5;30.0;7\n',
    "azure.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
    "2023-11-16 23:59:59.2500000,1200,5\r\n2023-11-17 00:00:00.7500000,30,7\r\n",
    "zones.csv": "timestamp,input_tokens,output_tokens\n"
    "2024-03-01T12:00:00Z,1200,5\n2024/3/1 13:00:01.5+01:00,30,7\n",
    "burstgpt.csv": "Timestamp,Session ID,Model,Request tokens,Response tokens,Total tokens\n"
    "5,a,m,1200,5,1205\n6.5,b,m,30,7,37\n",
    **{
        f"epoch {unit:g}.csv": "timestamp,input_tokens,output_tokens\n"
        f"{1_700_000_000 * unit},1200,5\n{1_700_000_000 * unit + 15 * unit // 10},30,7\n"
        for unit in (10**3, 10**6, 10**9)
    },
    "mooncake.jsonl": '{"timestamp": 0, "input_length": 1200, "output_length": 5}\n'
    '{"timestamp": 1500, "input_length": 30, "output_length": 7, "hash_ids": []}\n',
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_requests(name, tmp_path):
    (tmp_path / name).write_text(LAYOUTS[name])
    trace = Trace.read(tmp_path / name)
    assert trace.arrivals.tolist() == pytest.approx([0, 1.5], abs=1e-6)
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([1200, 30], [5, 7])


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [("29.2.2024", "01.03.2024", "1.200"), ("29 Feb 2024", "1 March 2024", "1\xa0200")],
)
def test_dates_and_counts_as_spreadsheets_spell_them(first, second, count, tmp_path):
    rows = f"{first} 23:59:59;{count};1\n{second} 0:00:00.5;3;1\n"
    (tmp_path / "t.csv").write_text(f"Timestamp;Context Tokens;Generated Tokens\n{rows}", "utf-8")
    trace = Trace.read(tmp_path / "t.csv")
    assert (trace.arrivals.tolist(), trace.input_tokens.tolist()) == ([0, 1.5], [1200, 3])


def test_failed_requests_are_left_out_and_prompts_stay_with_their_rows(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("arrival,input_tokens,output_tokens,prompt\n0,4,0,a\n1,4,2,\n2,4,2,c\n")
    with pytest.warns(UserWarning, match="1 requests with no output"):
        assert Trace.read(path).prompts == [None, "c"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2,-4,1", "input_tokens must be a number of tokens, got '-4'"),
        ("2,4,", "output_tokens must be a number of tokens"),
        ("2,4,1.5", "output_tokens must be a whole number"),
        ("2,4.000,1", "input_tokens is ambiguous"),
        ("soon,4,1", "arrival must be"),
        ("03/04/2024 10:00,4,1", "year first"),
        ("2024-13-01 10:00,4,1", "year first"),
        ("2024-03-04 10:00,4,1", "a date in every row, or a number in every row"),
        ("2,41408,1", "can never fit"),
    ],
)
def test_a_bad_row_is_named(row, message, tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text(f"arrival,input_tokens,output_tokens\n1,4,1\n{row}\n")
    with pytest.raises(ValueError, match=f"trace.csv, (row|line) 3: .*{message}"):
        simulate(path, "rtx4090-llama3.1-8b")
