import contextlib
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_circuits import SmallCircuit

import dmeta
import dmeta_circuit
from dmeta_circuit.reader import parse

TEXT = SmallCircuit().format_file()


def edit_line(section, offset, edit):
    """Edit the line `offset` below a section's first line. Return the text and the line number."""
    lines = TEXT.split("\n")
    index = lines.index(f"${section}") + offset
    lines[index] = edit(lines[index]) if callable(edit) else edit
    return "\n".join(lines), index + 1


@pytest.mark.parametrize(
    ("section", "offset", "edit", "message"),
    [
        ("problem", 2, "two", "not a finite number"),
        ("problem", 6, "AA", "2 different letters"),
        ("problem", 10, "5", "from 0 to 4"),
        ("problem", 14, "E", "not supported"),
        ("genotypes", 1, "bias fact bcd hist ext WW", "Did you mean 'facts'"),
        ("genotypes", 1, "bias facts bcd hist ext WX", "letters W, R, S and T"),
        ("input", 2, "1.5", "expected 2 numbers"),
        ("input", 2, "1,5 1,5", "decimals with a point"),
        ("input", 2, "nan 1.5", "not a finite number"),
        ("input", 2, "1.5 1e999", "not a finite number"),
        ("tweak", 2, "1 2", "only 0"),
        ("tweak", 18, "0 1", r"tau\[B\] is free, but delay equations"),
        ("limits", 2, "-1", "strength"),
        ("limits", 4, "(3, 1) (0, 1)", "empty"),
        ("limits", 4, "(1, 3)", "2 ranges"),
        ("limits", 16, "(0, 20) (5, 20)", "cannot start at 0"),
        ("bias", 1, "4097 -5.0 1 1", "only one at time 0"),
        ("facts", 2, lambda line: "x" + line, "not a finite number"),
        ("facts", 3, lambda line: line.replace("4098", "4100", 1), "consecutive"),
        ("facts", 3, lambda line: line.replace(" 2.5 ", " 1.5 "), "increasing time"),
        ("facts", 2, "4096 1.0 1 1", "not all among"),
        ("facts", 2, "8195 1.0 1 1", "cycle 14 lasts from 21.1"),
        ("weights", 1, "4097 1.0 1 1", "rows of the facts"),
        ("bcd", 1, "4097.5 1", "not the lineage number"),
    ],
)
def test_malformed_lines_are_reported_with_section_and_line(section, offset, edit, message):
    text, number = edit_line(section, offset, edit)
    with pytest.raises(dmeta.InputError, match=rf"small, section \${section}, line {number}: .*{message}"):
        parse(text, "small")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no section $problem"),
        (TEXT[:-20], "ends before this section is closed"),
        (TEXT.replace("$$\n", "", 1), "$genotypes opens before"),
        (TEXT.replace("$input\n", ""), "closes no section"),
        (TEXT + "$version\nfly_sa -s sd file\n$$\n", "-s sd selects delay equations"),
        (TEXT + "$version\nfly_sa -g k file\n$$\n", "-g k is not supported"),
        (TEXT + "$dmeta_settings\nregulation relu\n$$\n", "found 'regulation relu'"),
        (TEXT + "$dmeta_settings\nregulation exp\nregulation sqrt\n$$\n", "regulation is set twice"),
        (TEXT + "$tweak\n$$\n", "already appeared"),
        (edit_line("input", 2, "")[0], "section $input"),
        (edit_line("problem", 12, "6")[0], "$problem says 6"),
        (edit_line("ext", 1, "")[0], "expected lineages 8195 to 8199"),
    ],
    ids=range(12),
)
def test_broken_structure_is_reported(text, message):
    with pytest.raises(dmeta.InputError, match=re.escape(message)):
        parse(text, "small")


@settings(max_examples=200)
@given(
    st.integers(0, TEXT.count("\n")), st.sampled_from(["", "0", "N/A", "$$", "-1 -1", "(1, 2)", "8195 0 1"])
)
def test_malformed_lines_raise_only_input_error(index, replacement):
    lines = TEXT.split("\n")
    lines[index] = replacement
    with contextlib.suppress(dmeta.InputError):
        assert dmeta_circuit.CircuitProblem(parse("\n".join(lines), "small")).space.size


def test_a_file_saved_on_windows_with_tabs_and_comments_scores_the_same(tmp_path):
    text = TEXT.replace("$facts\n", "$facts\n# 4096 2.5 1 1\n\n").replace(" ", "\t").replace("$$", "$$  ")
    path = tmp_path / "saved.txt"
    path.write_text("A title\n" + text, encoding="utf-8-sig", newline="\r\n")
    assert dmeta_circuit.score(dmeta_circuit.read(path)) == dmeta_circuit.score(parse(TEXT, "small"))


def test_unreadable_files_are_reported(tmp_path):
    with pytest.raises(dmeta.InputError, match="Did you mean 'dm_hkgn58_sss'"):
        dmeta_circuit.read("dm_hkgn58")
    (tmp_path / "wide").write_text(TEXT, encoding="utf-16")
    with pytest.raises(dmeta.InputError, match="line 1: this is not UTF-8"):
        dmeta_circuit.read(tmp_path / "wide")


@pytest.mark.parametrize("inputs", [0, 2])
def test_writing_keeps_every_digit_and_the_rest_of_the_file(tmp_path, inputs):
    circuit = original = parse(SmallCircuit(inputs=inputs).format_file(), "small")
    for factor in (1 / 3, -1e-9 / 7):  # the first adds $eqparms, and the second replaces it
        parameters = circuit.free.holding(circuit.parameters().flat() * factor)
        circuit = dmeta_circuit.read(dmeta_circuit.write(circuit, parameters, tmp_path / "fitted"))
        np.testing.assert_array_equal(circuit.parameters("eqparms").flat(), parameters.flat())
        assert re.sub(r"\n\n\$(eqparms|dmeta_settings).*?\$\$", "", circuit.text, flags=re.S) == original.text


def test_tweak_chooses_the_variables():
    problem = dmeta_circuit.CircuitProblem(parse(edit_line("tweak", 4, "0 1")[0], "small"))
    assert problem.space.names[:6] == ("R[A]", "R[B]", "T[A,B]", "T[B,A]", "T[B,B]", "E[A,X]")
    parameters = problem.parameters(np.arange(problem.space.size))
    assert parameters.T.tolist() == [[SmallCircuit().values["T"][0, 0], 2], [3, 4]]


def test_a_fixed_parameter_outside_its_range_is_rejected():
    with pytest.raises(dmeta.InputError, match=r"tau\[B\] = 60"):
        dmeta_circuit.CircuitProblem(parse(TEXT.replace("6.0 6.0", "6.0 60"), "small"))


def test_the_fingerprint_depends_on_content_and_not_on_formatting():
    def get_fingerprint(text, **options):
        return dmeta_circuit.CircuitProblem(parse(text, "small"), **options).fingerprint()

    assert get_fingerprint(TEXT) == get_fingerprint("$comment\nhello\n$$\n" + TEXT.replace(" ", "  "))
    others = [get_fingerprint(TEXT, weighted=True), get_fingerprint(edit_line("facts", 2, "4097 2.5 1 1")[0])]
    assert get_fingerprint(TEXT) not in others


@pytest.mark.parametrize("regulation", ["tanh", "heaviside"])
def test_a_saved_fit_keeps_its_sigmoid_and_fixed_parameters(tmp_path, regulation):
    circuit = parse(edit_line("tweak", 2, "0 0")[0], "small")
    fixed = circuit.parameters()._replace(R=np.array([2.5, 0.75]))
    problem = dmeta_circuit.CircuitProblem(circuit, regulation=regulation, fixed=fixed)
    x = 0.99 * problem.solution()
    path = problem.write(x, tmp_path / "fitted")
    loaded, saved = dmeta_circuit.load(path), dmeta_circuit.read(path)
    assert dmeta_circuit.score(saved) == loaded.score(loaded.solution()) == problem.score(x)
    assert dmeta_circuit.simulate(saved).equals(problem.simulate(x))
    assert loaded.fingerprint() == problem.fingerprint()
    assert dmeta_circuit.write(saved, saved.parameters(), tmp_path / "copy").read_text() == saved.text
    refitted = dmeta_circuit.load(path, regulation="sqrt").write(x, tmp_path / "refitted")
    assert dmeta_circuit.read(refitted).regulation == "sqrt"


@pytest.mark.parametrize(
    "section",
    [
        "$dmeta_settings\nregulation tanh",
        "$dmeta_settings\n# typed by hand\nRegulation:\tTANH",
        "$version\nfly_sa -s rck -g t file",
        "$version\nfly_sa -g h file\n$$\n$dmeta_settings\nregulation tanh",
    ],
)
def test_the_recorded_sigmoid_is_the_default_and_a_conflict_is_logged(section, caplog):
    circuit, specification = parse(f"{TEXT}{section}\n$$\n", "small"), SmallCircuit()
    for requested, sigmoid in ((None, "tanh"), ("exp", "tanh"), ("sqrt", "sqrt")):
        expected = specification.compute_chi_squares(sigmoid)[0]
        assert dmeta_circuit.score(circuit, regulation=requested).chi_square == pytest.approx(expected, 1e-7)
    assert caplog.messages == ["Using regulation sqrt, although small records tanh."]


def test_the_delay_solver_is_accepted_if_all_delays_are_zero():
    text = TEXT.replace("6.0 6.0", "0 0").replace("(2, 10)", "(0, 10)") + "$version\nfly_sa -s sd file\n$$\n"
    assert dmeta_circuit.score(parse(text, "small")) == dmeta_circuit.score(parse(TEXT, "small"))
