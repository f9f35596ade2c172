"""PyTorch programs whose largest step is easy to miss."""

from textwrap import dedent

import pytest
import torch
from torch import nn

import floodmark
from tests.backends.programs import analyze

START = """\
import math, random, torch
from torch import nn
net = nn.Sequential(nn.Linear(64, 4096, bias=False), nn.Linear(4096, 10, bias=False)).cuda()
optimizer = torch.optim.SGD(net.parameters())
def train(rows=8):
    optimizer.zero_grad(); loss = net(torch.randn(rows, 64).cuda()).square().mean(); loss.backward(); optimizer.step()
    return loss.item()
"""
CUBLAS = 2 * 8320 * 1024  # its workspaces, for the forward and the backward pass


def followed(folder, code, **options):
    return analyze(folder, START + dedent(code).removeprefix("\n"), **options)


def batches(report):
    return {stage["batch"] for stage in report["stages"]}


def test_counters_stoppers_and_libraries_counters_hide_no_step(tmp_path):
    code = """
        best, waited, config, schedule = 1, 0, {"count": 0}, torch.optim.lr_scheduler.StepLR(optimizer, 9)
        for epoch in range(30):
            for _ in range(200):
                loss = train()
                config["count"] += 1
                if config["count"] % 4321 == 0:
                    net(torch.zeros(11, 64))
                if config["count"] > 30 * 200:
                    net(torch.zeros(99, 64))
            best, waited = (best, waited + 1) if math.log10(loss) >= best else (loss, 0)
            if waited == 2:
                break
            schedule.step()
            if schedule.last_epoch == 25:
                net(torch.zeros(12, 64))
        assert (epoch, config["count"]) == (29, 30 * 200)
    """
    report = followed(tmp_path, code)
    assert (report["complete"], batches(report)) == (True, {8, 11, 12})


def test_a_size_by_chance_is_the_largest_and_one_that_results_pick_is_a_gap(tmp_path):
    code = """
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for epoch in range(40):
            plateau.step(train(random.choice([8] * 999 + [13])))
            if optimizer.param_groups[0]["lr"] < 1e-5:
                break
            if epoch == 30:
                net(torch.zeros(14, 64))
        scores = {rows: train(rows) for rows in (2, 4, 3)}
        best = max(scores, key=scores.get)
        net(torch.zeros(best, 64))
    """
    report = followed(tmp_path, code)
    assert {13, 14} <= batches(report) and ("size", 17) in [(gap["kind"], gap["line"]) for gap in report["gaps"]]


@pytest.mark.parametrize(("limit", "count"), [(None, 3000), (50, 51)])  # a window, and the result that is being made
def test_results_pile_up_in_one_list_while_another_is_emptied(tmp_path, limit, count):
    code = f"""
        import collections
        kept, pending = collections.deque(maxlen={limit}), []
        for _ in range(3000):
            pending.append(train())
            pending.clear()
            with torch.no_grad():
                kept.append(net[0](torch.zeros(256, 64).cuda()))
    """
    assert followed(tmp_path, code)["peak_bytes"] == pytest.approx(count * 256 * 4096 * 4 + CUBLAS, rel=0.02)


def test_a_cache_that_grows_by_hand_is_taken_to_its_last_size(tmp_path):
    code = """
        train()
        cache = torch.zeros(16, 1, 64).cuda()
        with torch.no_grad():
            while cache.shape[1] < 5000:
                last = net(cache)[:, -1:, :1]
                cache = torch.cat([cache, last.expand(-1, -1, 64)], 1)
                if (last == 0).all():
                    break
    """
    hidden = 16 * 4999 * 4096 * 4
    assert followed(tmp_path, code)["peak_bytes"] == pytest.approx(
        hidden + CUBLAS, rel=0.025
    )  # the cache is a 64th of it


def test_a_loss_that_is_summed_over_a_loop_keeps_each_round_for_its_gradient(tmp_path):
    code = """
        for _ in range(100):
            total = 0
            for _ in range(700):
                total += net(torch.zeros(256, 64).cuda()).sum()
            total.backward()
            optimizer.step()
    """
    report = followed(tmp_path, code)
    assert report["peak_bytes"] == pytest.approx(700 * 256 * (4096 + 64) * 4, rel=0.02)
    assert report["complete"] and "by the line train.py:11" in report["warnings"][0]


def test_a_batch_is_set_where_the_program_sets_it_and_needs_no_card(tmp_path):
    code = """
        PAIRS = 64
        data = torch.utils.data.TensorDataset(torch.randn(100, 64))
        for (x,) in torch.utils.data.DataLoader(data, PAIRS, drop_last=True):
            y = net(x.cuda())
            (y @ y.T).sum().backward()
            optimizer.step()
    """
    report = followed(tmp_path, code, batch=100_000, device=None)
    assert report["batch"] == 100_000 and report["peak_bytes"] > 4 * 100_000**2


def test_a_sparse_gradient_has_only_the_rows_that_were_read(tmp_path):
    code = """
        import torch
        table = torch.nn.Embedding(2**20, 256, sparse=True).cuda()
        optimizer = torch.optim.SGD(table.parameters())
        table(torch.randint(1000, (512, 20)).cuda()).square().sum().backward()
        optimizer.step()
    """
    report, rows = analyze(tmp_path, code), 512 * 20 * 256 * 4
    assert report["complete"] and rows < report["peak_bytes"] - 2**20 * 256 * 4 < 6 * rows


def test_steps_in_a_child_and_in_a_thread_are_stages(tmp_path):
    code = """
        import multiprocessing, threading
        def work(rows):
            return sum(train(rows) for _ in range(2))
        if __name__ == "__main__":
            with multiprocessing.get_context("fork").Pool(1) as pool:
                if pool.apply(work, (21,)) > 5:
                    threading.Thread(target=lambda: net(torch.zeros(22, 64))).start()
    """
    report = followed(tmp_path, code)
    assert (report["complete"], batches(report)) == (True, {21, 22})


def test_optuna_is_led_to_its_largest_trial(tmp_path):
    pytest.importorskip("optuna")
    code = """
        import optuna
        def objective(trial):
            word = trial.suggest_categorical("word", ["a", "abc", "ab"])
            return train(trial.suggest_int("rows", 1, 5000) * len(word))
        optuna.create_study().optimize(objective, n_trials=1000)
    """
    report = followed(tmp_path, code)
    assert (report["complete"], report["batch"]) == (True, 3 * 5000) and "extremes" in report["warnings"][0]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(64, 4), nn.ModuleList(nn.Linear(64, 4096) for _ in range(4))

    def forward(self, x):
        picks, outputs = self.gate(x).topk(2)[1], []
        for number, expert in enumerate(self.experts):
            if not (picks == number).any():
                continue
            outputs.append(expert(x[torch.where(picks == number)[0]]))
        return outputs


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(64, 8), nn.Linear(64, 4096)

    def forward(self, x):
        return self.small(x) if x.sum() > 0 else self.large(x)


@pytest.mark.parametrize(("module", "outputs"), [(Experts, 4), (Either, 1)])
def test_inside_a_module_a_test_of_values_takes_the_costlier_side(module, outputs):
    report = floodmark.analyze(module(), input_shape="64", batch=10_000, mode="inference")
    assert report.peak_bytes == pytest.approx(outputs * 10_000 * 4096 * 4, rel=0.08)  # no expert gets a token twice


def test_a_step_without_its_data_is_that_with_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = """
        net.load_state_dict(torch.load("best.pt"))
        rows, labels = torch.load("rows.pt")
        for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows, labels), 500):
            optimizer.zero_grad(); nn.functional.cross_entropy(net(x.cuda()), y.cuda()).backward(); optimizer.step()
    """
    absent = followed(tmp_path, code)
    torch.save((torch.zeros(2000, 64), torch.zeros(2000, dtype=torch.int64)), tmp_path / "rows.pt")
    present = followed(tmp_path, code)
    labels = 500 * 8  # those that stand in are held throughout
    assert (absent["fits"], absent["batch"], absent["peak_bytes"]) == (True, 500, present["peak_bytes"] + labels)
    assert ["rows.pt" in " ".join(x["assumptions"]) for x in (absent, present)] == [True, False]


def test_a_loaders_workers_and_queue_count_in_ram(tmp_path):
    code = """
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 10**6
            def __getitem__(self, at): return torch.zeros(2**20)
        for x in torch.utils.data.DataLoader(Rows(), 8, num_workers=5, prefetch_factor=30):
            train()
    """
    batch, held = 8 * 2**20 * 4, followed(tmp_path, code)["devices"]["cpu"]["peak_bytes"]
    assert held == pytest.approx((5 * 30 + 5) * batch, rel=0.03)  # the queue, and the samples of each worker


def test_one_run_serves_the_cards_that_it_cannot_tell_apart(tmp_path):
    (path := tmp_path / "train.py").write_text(f"{START}train()")
    program = floodmark.load(path, device="T4")
    turing, ada, hopper = (floodmark.analyze(program, device=card).peak_bytes for card in ("T4", "L4", "H100"))
    assert (ada - turing, hopper - turing) == (0, 2 * 32 * 2**20 - CUBLAS)
