def test_a_folder_serves_one_kind_of_run(stanchion, tmp_path):
    output = "--output", tmp_path / "out"
    assert stanchion("reproduce", "value_iteration", "--quick", *output)[0] == 0
    result = (tmp_path / "out/result.json").read_bytes()
    for other in (["value_iteration"], ["evidence", "--quick"]):
        assert "holds another run" in stanchion("reproduce", *other, *output)[2]
    errors = stanchion("reproduce", "value_iteration", "--quick", "--data", tmp_path, *output)[2]
    assert "--quick reads no --data" in errors
    assert (tmp_path / "out/result.json").read_bytes() == result
    assert stanchion("reproduce", "value_iteration", "--quick", *output)[0] == 0
