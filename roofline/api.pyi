# fmt: off
# isort: skip_file
# The stable names, which docs/api.md describes and `roofcast` itself offers too.
from .calibration import Calibration as Calibration
from .cards.by_name import check as check, matmul_efficiency as matmul_efficiency, summarize_card as summarize_card
from .cards.lookup import calibrate as calibrate, own_profile as own_profile, reference_profile as reference_profile
from .cards.lab import read_lab as read_lab
from .cards.outliers import check_many as check_many
from .compare.gpus import compare as compare, compare_cards as compare_cards
from .compare.model_fit import fits as fits
from .engines.setup import Setup as Setup
from .planner.solve import plan as plan, solve as solve
from .profiles.building import build_profile as build_profile
from .profiles.store import load_profile as load_profile, save_profile as save_profile
from .reexports import (
    InfeasibleError as InfeasibleError, InputError as InputError, RoofcastError as RoofcastError,
    load_model as load_model, size_model as size_model,
)
from .schema.job import BatchJob as BatchJob, Job as Job, Sizing as Sizing, Split as Split
from .schema.plan import Plan as Plan
from .schema.prices import Prices as Prices
from .schema.resolved_options import assumptions as assumptions
from .step.stepper import Batch as Batch, Chunk as Chunk, Stepper as Stepper
from .tools.simulate_trace import Scheduler as Scheduler, simulate as simulate
from .tools.step_breakdown import time_step as time_step
from .traces.export import trace_records as trace_records
from .traces.prometheus import read_scrapes as read_scrapes
from .traces.read import read_trace as read_trace
from .traces.workload_file import read_routes as read_routes, read_scenarios as read_scenarios
from .validation.benchmark import benchmark_of as benchmark_of, validate as validate
from .validation.fit import fit_and_store as fit_and_store
from .validation.results import read_runs as read_runs
from .workload.routes import Route as Route
from .workload.slo import Targets as Targets
from .workload.workload import Workload as Workload

# What the commands use besides, to parse options and to present answers. These may change in any release.
from .calibration import can_plan as can_plan, least_sure as least_sure
from .calibration.evidence import source_of_rows as source_of_rows
from .cards.by_name import card_named as card_named, status_of as status_of
from .cards.card import Card as Card
from .cards.compare import (
    Comparison as Comparison, Entry as Entry, FigureRow as FigureRow, Value as Value,
    compare_figures as compare_figures,
)
from .cards.curves import curve as curve
from .cards.health import Finding as Finding, Health as Health, check_health as check_health
from .cards.lab import HEADLINES as HEADLINES, Lab as Lab, Spread as Spread, is_folder as is_folder
from .cards.lookup import find_profile as find_profile, name_of as name_of
from .cards.outliers import Verdict as Verdict
from .cards.peers import links as links
from .cards.soak import Drift as Drift, Soak as Soak
from .cards.summary import (
    CURVE_ROWS as CURVE_ROWS, CURVE_WIDTH as CURVE_WIDTH, Figure as Figure, Unit as Unit, card_figures as card_figures,
    efficiency_curves as efficiency_curves, summarize as summarize, why_probe_failed as why_probe_failed,
)
from .compare.gpus import Outcome as Outcome, SideBySide as SideBySide
from .compare.model_fit import ModelFit as ModelFit
from .compare.scores import (
    Measure as Measure, Score as Score, gpus_of as gpus_of, measure_of as measure_of, rate_of as rate_of,
    score as score,
)
from .engines import find_engine as find_engine
from .engines.fit_store import Means as Means, stored_fits as stored_fits
from .engines.memory_budget import memory_budget as memory_budget
from .engines.setup import Deployment as Deployment
from .frames import plain_value as plain_value
from .operations import (
    Collective as Collective, DecodeAttention as DecodeAttention, Gemm as Gemm, MlaDecode as MlaDecode, Moe as Moe,
    Operation as Operation, PrefillAttention as PrefillAttention, Read as Read,
)
from .options import (
    Amount as Amount, Choice as Choice, Count as Count, File as File, Files as Files, Flag as Flag, Option as Option,
    Seconds as Seconds, Text as Text, options_of as options_of,
)
from .planner.assemble import Solution as Solution
from .profiles.building import count_cache_hits as count_cache_hits
from .profiles.datasheet import datasheet_of as datasheet_of, hardware_of as hardware_of
from .profiles.profile import Device as Device, Profile as Profile, Skip as Skip
from .profiles.store import (
    new_profile_path as new_profile_path, shipped_ids as shipped_ids, shipped_profile as shipped_profile,
    store_folder as store_folder, stored_profiles as stored_profiles,
)
from .profiles.timings import timings_csv as timings_csv
from .progress import progress_listener as progress_listener, report_progress as report_progress
from .schema.cost import Cost as Cost, Way as Way
from .schema.engine_flags import EngineFlags as EngineFlags
from .schema.job import MAX_REPLICAS as MAX_REPLICAS, OPTIONS as OPTIONS
from .schema.plan import (
    BatchRun as BatchRun, ColocatedBaseline as ColocatedBaseline, Fleet as Fleet, FleetOption as FleetOption,
    Forecast as Forecast, Layout as Layout, Load as Load, Mixed as Mixed, Optimized as Optimized,
    MeasuredServer as MeasuredServer, RatePoint as RatePoint, SweepPoint as SweepPoint,
)
from .schema.resolved_options import Assumption as Assumption
from .schema.serve_command import about_ignored as about_ignored, with_serve_command as with_serve_command
from .step.stepper import OperationTime as OperationTime
from .tools.simulate_trace import SimulatedLog as SimulatedLog
from .tools.step_breakdown import Phase as Phase
from .traces.export import BLOCK_SIZE as BLOCK_SIZE, load_facts as load_facts, prompt_blocks as prompt_blocks
from .traces.log_options import LogFormat as LogFormat
from .traces.options import TrafficFiles as TrafficFiles
from .traces.prometheus import (
    parse_scrape as parse_scrape, scraped_fields as scraped_fields, vllm_pool_tokens as vllm_pool_tokens,
)
from .validation.benchmark import (
    Benchmark as Benchmark, Validation as Validation, deployment_of as deployment_of,
    with_own_command as with_own_command,
)
from .validation.diagnosis import Diagnosis as Diagnosis, diagnose as diagnose
from .validation.documents import find as find, find_number as find_number
from .validation.faults import Fault as Fault
from .validation.fit import Fit as Fit, by_deployment as by_deployment, sound_runs as sound_runs
from .validation.measured_run import BENCH_KEY as BENCH_KEY, BenchNotes as BenchNotes, MeasuredRun as MeasuredRun
from .validation.results import runs_in as runs_in
from .validation.server_info import server_facts as server_facts
from .workload.arrivals import ReplicaGroup as ReplicaGroup, Traffic as Traffic, TrafficGenerator as TrafficGenerator
from .workload.limits import MAX_REQUESTS as MAX_REQUESTS
from .workload.metrics import (
    METRIC_NAMES as METRIC_NAMES, Latency as Latency, Metric as Metric, Metrics as Metrics, Statistic as Statistic,
    Throughput as Throughput,
)
from .workload.request import Request as Request
from .workload.trace import in_words as in_words
