"""`python -m benchmarks bank`: its reader, its training and its report."""

import json
import re

import pytest
import torch
import torch.nn.functional as F

from benchmarks.learning.bank.dataset import read_clients
from benchmarks.learning.bank.report import format_experiment
from benchmarks.learning.bank.results import Experiment, Score
from benchmarks.learning.bank.training import (
    Network,
    Rows,
    make_initial_weights,
    split_rows,
    train_networks,
)

from .learning_support import RESULTS_0_1_0, get_error_line, read_report, run_command

HEADER = (
    "age job marital education default housing loan contact month day_of_week duration campaign "
    "pdays previous poutcome emp.var.rate cons.price.idx cons.conf.idx euribor3m nr.employed y"
)


def make_bank_text(count=20):
    """Made-up clients in the format of bank-additional.csv. Long calls end in a "yes"."""
    lines = [";".join(f'"{name}"' for name in HEADER.split())]
    for row in range(count):
        job, answer = ("retired", "admin.", "student")[row % 3], "no" if row % 4 else "yes"
        lines.append(
            f'{20 + row};"{job}";"single";"basic.9y";"no";"yes";"no";"cellular";"may";"tue";'
            f'{100 if row % 4 else 900};2;999;0;"nonexistent";'
            f'-1.5;92.125;-40.5;1.25;5000;"{answer}"'
        )
    return "\n".join(lines) + "\n"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "clients.csv"
    path.write_text(make_bank_text())
    return path


def test_categories_become_alphabetical_codes(file):
    clients = read_clients(file)
    assert list(clients.inputs) == HEADER.split()[:-1]
    assert clients.inputs["job"][:3].tolist() == [1, 0, 2]
    assert clients.inputs.iloc[0, -5:].tolist() == [-1.5, 92.125, -40.5, 1.25, 5000]
    assert clients.subscribed[:5].tolist() == [True, False, False, False, True]


def test_the_older_files_are_read(file):
    file.write_text(
        "age;job;marital;education;default;balance;housing;loan;contact;day;month;duration;"
        "campaign;pdays;previous;poutcome;y\n"
        "41;services;single;primary;no;-250;no;no;unknown;7;oct;60;1;-1;0;other;yes\n"
    )
    inputs = read_clients(file).inputs
    assert (inputs.shape, inputs["balance"][0], inputs["day"][0]) == ((1, 16), -250, 7)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(";", ","),
        lambda text: text.replace(";", "\t").replace('"', ""),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n" + ";" * 20 + "\n"),
        lambda text: "\n" + text,
        lambda text: ";" * 20 + "\n" + text,
        lambda text: "sep=;\n" + text,
        lambda text: '\ufeff"sep=,"\r\n' + text.replace(";", ","),
        lambda text: "Clients, by age\nExported on Monday\n\n" + text,
        lambda text: text.upper(),
        lambda text: text.replace("day_of_week", "Day of Week").replace("emp.var.", "emp_var_"),
        lambda text: text.replace(";900;", ";9.0E+02;"),
        lambda text: text.replace('"retired"', '" Retired "', 2),
        lambda text: text.replace("\n", ";;\n"),
    ],
)
def test_a_spreadsheets_copy_reads_the_same(file, resave):
    expected = read_clients(file).name
    file.write_text(resave(make_bank_text()), encoding="utf-8", newline="")
    assert read_clients(file).name == expected


def test_decimal_commas_are_read_only_when_declared(file, capsys):
    expected = read_clients(file).name
    file.write_text(make_bank_text().replace("-1.5;92.125;-40.5;1.25", "-1,5;92,125;-40,5;1,25"))
    assert "--decimal ," in get_error_line(capsys, "bank", file)
    assert read_clients(file, ",").name == expected


@pytest.mark.parametrize(
    ("corrupt", "expected_text"),
    [
        (lambda text: "", "download it again"),
        (lambda text: text[: text.index("\n")], "no rows"),
        (lambda text: make_bank_text(1), "one row"),
        (lambda text: text[:-3], "truncated"),
        (lambda text: text[:-12], "data row 20"),
        (lambda text: text.replace('"euribor3m"', '"rate"'), "no column 'euribor3m'"),
        (lambda text: text.replace('"pdays"', '"age"'), "more than one column 'age'"),
        (lambda text: text.replace("\n22;", "\nold;"), "data row 3: 'age' is 'old'"),
        (lambda text: text.replace(";900;", ";1.900;"), "thousands"),
        (lambda text: text.replace(";900;", ";2.000;"), "thousands"),
        (lambda text: text.replace(";1.25;", ";inf;"), "'euribor3m' is 'inf'"),
        (lambda text: text.replace('"admin."', '"admin"'), "'job' is 'admin'"),
    ],
)
def test_a_bad_file_is_rejected_in_one_line(file, tmp_path, capsys, corrupt, expected_text):
    file.write_text(corrupt(make_bank_text()))
    line = get_error_line(capsys, "bank", file, "--output", tmp_path / "out")
    assert str(file) in line
    assert expected_text in line
    assert not (tmp_path / "out").exists()


def test_a_missing_file_is_named(tmp_path, capsys):
    assert "absent.csv" in get_error_line(capsys, "bank", tmp_path / "absent.csv")
    assert "FILE" in get_error_line(capsys, "bank")


def test_scaling_is_fitted_on_the_training_rows(file):
    clients = read_clients(file)
    train, test = split_rows(clients, "file order")
    torch.testing.assert_close(torch.cat([train.inputs, test.inputs])[:, 0], torch.arange(20) / 15)
    assert train.inputs[:, -1].tolist() == [0] * 16  # A constant column.
    train, test = split_rows(clients, "shuffled")
    ages = torch.cat([train.inputs, test.inputs])[:, 0]
    assert len(ages.unique()) == 20
    assert ages.tolist() != sorted(ages.tolist())


def train_reference(network, activation, train, test, steps):
    """The textbook loop, in float64."""
    hidden, output = (weights.double() for weights in make_initial_weights(network, 3))
    hidden_bias, bias = torch.zeros(network.hidden_size).double(), torch.zeros(1).double()
    alpha = torch.ones(1).double()
    parameters = [each.requires_grad_() for each in (hidden, hidden_bias, output, bias, alpha)]
    optimizer = torch.optim.SGD(parameters, network.learning_rate)

    def compute_logits(rows):
        x = F.linear(rows.inputs.double(), hidden, hidden_bias)
        x = x.where(x > 0, alpha * x.tanh()) if activation == "TaLU" else getattr(x, activation)()
        return F.linear(x, output, bias).flatten()

    for _ in range(steps):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(compute_logits(train), train.labels.double()).backward()
        optimizer.step()
    return compute_logits(test).detach().float(), alpha.item()


def make_random_rows(count):
    inputs = torch.rand(count, 3)
    return Rows(inputs, (inputs[:, 0] > inputs[:, 1]).float())


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "TaLU", "ReLU"])
def test_networks_in_one_batch_train_as_they_do_separately(activation, device):
    networks = [Network(2, 1.2, 0), Network(5, 0.1, 0), Network(3, 1.2, 1)]
    train, test = make_random_rows(300), make_random_rows(270)
    outcomes = train_networks(networks, activation, train, test, steps=12, device=device)
    method = "relu" if activation == "ReLU" else activation
    expected = [train_reference(network, method, train, test, 12) for network in networks]
    torch.testing.assert_close(outcomes, expected, rtol=1e-4, atol=1e-4)


def test_a_network_that_diverges_does_not_affect_the_others(device):
    networks = [Network(4, 1e30, 0), Network(4, 0.1, 0)]
    train, test = make_random_rows(30), make_random_rows(10)
    diverged, unaffected = train_networks(networks, "TaLU", train, test, steps=6, device=device)
    assert not diverged[0].isfinite().all()
    expected = train_reference(networks[1], "TaLU", train, test, 6)
    torch.testing.assert_close(unaffected, expected, rtol=1e-4, atol=1e-4)


def test_the_report_has_both_splits_and_can_be_written_again(tmp_path, file, device):
    file.write_text(make_bank_text(60))
    out = tmp_path / "out"
    arguments = ["bank", file, "--output", out, "--device", device, "--steps", 40, "--rates", 1.2]
    arguments += ["--hidden", 4, "--activations", "tanh", "TaLU"]
    run_command(*arguments)
    run_command(*arguments, "--drop-duration")
    text = read_report(out)
    assert '| Always "no" | - | - | - | 75.00 | 0.500 |' in text
    # Only the duration tells these clients apart.
    assert text.count("| TaLU | 4 | 1.2 | - | 100.00 | 1.000 | 100.00 | 1.000 |") == 1
    assert text.count("known only after the call") == 1
    assert {json.loads(path.read_text())["inputs"] for path in out.glob("*.json")} == {19, 20}

    file.unlink()
    (out / "report.md").unlink()
    run_command("bank", "--report-only", "--output", out)
    assert read_report(out) == text


@pytest.mark.parametrize(
    ("data", "steps", "paper"),
    [
        ("bank-additional-full.csv", 10_000, "71.72"),
        ("bank-additional-full.csv", 100, "-"),
        ("bank.csv", 10_000, "-"),
    ],
)
def test_the_papers_figure_appears_only_beside_its_own_experiment(data, steps, paper):
    baselines = {"file order": 60.0, "shuffled": 80.0}
    scores = [
        Score(split, "tanh", 20, 1.2, seed, baseline + 2 * seed, 0.75, None)
        for split, baseline in baselines.items()
        for seed in range(3)
    ]
    *_, table = format_experiment(Experiment(data, 9, 20, steps, True, {}, baselines, scores))
    assert f"| 20 | 1.2 | {paper} | 62.00 ± 2.00 | 0.750 ± 0.000 | 82.00 ± 2.00 |" in re.sub(
        " +", " ", table
    )


def test_a_result_of_version_0_1_0_gives_its_published_figures():
    (path,) = RESULTS_0_1_0.glob("bank/*.json")
    *_, table = format_experiment(Experiment.from_json(json.loads(path.read_text())))
    assert "| 50 | 0.1 | 73.11 | 69.90 | 0.626 | 91.39 | 0.927 |" in re.sub(" +", " ", table)
