from pathlib import Path

from comm.ranks import output_of, python_ranks


def test_keras_trains_tables_alone_and_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with python_ranks(2, Path(__file__).with_name("with_keras.py").read_text(), KERAS_HOME=str(tmp_path)) as ranks:
        for rank in ranks:
            output_of(rank)
