"""Routes to other models and to an API."""

import pytest

from roofcast.roofline import api

ONE_GPU = {"tp": 1, "pp": 1, "input_len": 750, "output_len": 250}
OWNED = {"purchase_price": 8760.0, "lifetime_years": 2, "electricity_price": 0.2}


def plan(gpu="l40s", model="Qwen3-8B", **options):
    return api.solve(api.Job.of(model, **ONE_GPU | options), gpu).plan


@pytest.fixture
def routed(tmp_path):
    def routed(routes, top="rate = 10"):
        rows = "100,100\n" * 6 + "1000,100\n" * 3 + "20000,100\n"
        (tmp_path / "log.csv").write_text(f"prompt_tokens,completion_tokens\n{rows}")
        (path := tmp_path / "load.toml").write_text(f'{top}\ntrace = "log.csv"\n{routes}')
        return path

    return routed


ROUTES = '[routes.short]\nup_to = 100\nmodel = "Qwen3-0.6B"\n[routes.long]\nabove = "8k"\napi = true\n'
PRICES = {"gpu_hour": 1.0, "api_input": 0.01, "api_output": 1.0, "input_len": None, "output_len": None}


def test_routes_are_priced_beside_one_model_for_everything(routed):
    result = plan(workload=routed(ROUTES), **PRICES)
    short, long, rest = result.mixed.routes
    assert [each.share for each in (short, long, rest)] == pytest.approx([0.6, 0.1, 0.3])
    assert long.cost_per_hour == pytest.approx(3600 * (20_000 * 0.01 + 100) / 1e6)
    assert short.gpus == plan(model="Qwen3-0.6B", rate=6, input_len=100, output_len=100).fleet.gpus
    assert rest.gpus == plan(rate=3, input_len=1000, output_len=100).fleet.gpus
    assert result.mixed.cost_per_hour == pytest.approx(short.gpus + rest.gpus + long.cost_per_hour)
    assert result.mixed.single_gpus == result.fleet.gpus == plan(workload=routed(""), **PRICES).fleet.gpus


def test_routes_can_meet_a_target_that_one_model_cannot(routed):
    mixed = plan(workload=routed(ROUTES), ttft_ms=600, **PRICES).mixed
    assert (mixed.single_gpus, mixed.mix_wins) == (None, True)


def test_what_the_api_takes_in_another_scenario_is_priced_too(tmp_path):
    scenarios = "[day]\nrate = 2\ninput_len = 400\n[night]\nrate = 1\ninput_len = 12000\n"
    (path := tmp_path / "load.toml").write_text(f"{scenarios}[routes.long]\nabove = 8000\napi = true")
    long = plan(workload=path, **PRICES).mixed.routes[0]
    assert (long.cost_per_hour, long.dearest_per_hour) == (0, pytest.approx(3600 * (120 + 256) / 1e6))


def test_a_route_to_gguf_weights_takes_their_engine(routed):
    routes = '[routes.short]\nup_to = 100\nmodel = "Qwen3-0.6B"\nweights = "q4_0"'
    assert plan(workload=routed(routes), **PRICES).mixed.routes[0].command.startswith("llama-server")


def test_a_route_takes_its_share_of_stated_lengths():
    route = api.Route(name="long", above=2000, share=0.5, api=True)
    load, prices = api.Workload(rate=1, input_len=800, input_p95=2000), api.Prices(gpu_hour=1, api_output=1)
    mixed = api.plan("Qwen3-8B", "l40s", load, setup=api.Setup(tp=1, pp=1), prices=prices, routes=[route]).mixed
    assert mixed.routes[0].share == pytest.approx(0.025, rel=0.05)


def test_a_scenario_may_still_be_called_routes(tmp_path):
    (path := tmp_path / "load.toml").write_text("[routes]\nrate = 2")
    assert ([each.name for each in api.read_scenarios(path)], api.read_routes(path)) == (["routes"], [])


@pytest.mark.parametrize(
    ("routes", "top", "cause"),
    [
        ("[routes.a]\nup_to = 5", "rate = 1", "either model"),
        ("[routes.a]\napi = true", "rate = 1", "every request"),
        ("[routes.a]\napi = true\nabove = 9\nup_to = 5", "rate = 1", "Swap them"),
        ("[routes.a]\napi = true\nabov = 9", "rate = 1", "Did you mean 'above'"),
        ("[routes.a]\napi = true\nabove = 9", "rate = 1", "--api-price"),
        ('[routes.a]\nmodel = "Qwen3-4B"\nabove = 9', "concurrency = 2", "Give a rate"),
    ],
)
def test_a_route_that_makes_no_sense_is_refused(routed, routes, top, cause):
    with pytest.raises(api.InputError, match=cause):
        api.solve(api.Job.of("Qwen3-8B", workload=routed(routes, top)), "l40s")
