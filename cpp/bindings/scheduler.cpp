#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <map>
#include <string>

#include "bindings/bindings.hpp"
#include "scheduler/gittins.hpp"
#include "scheduler/simulator.hpp"

namespace py = pybind11;

// Python words the errors that users see; the checks here keep memory safe and loops finite.
namespace stanchion::bindings {
namespace {

using namespace scheduler;
using Doubles = py::array_t<double, py::array::c_style>;
using Integers = py::array_t<std::int64_t, py::array::c_style>;

Doubles costs_of(const Doubles& input_tokens, const Doubles& output_tokens) {
  if (input_tokens.size() != output_tokens.size()) throw py::value_error("the sizes must match");
  Doubles costs(input_tokens.size());
  double* result = costs.mutable_data();
  const std::size_t count = costs.size();
  without_gil([&] { service_costs(input_tokens.data(), output_tokens.data(), result, count); });
  return costs;
}

Doubles indices_of(const Doubles& costs, const Doubles& ages,
                   const std::optional<Doubles>& weights) {
  if (costs.ndim() != 2 || ages.ndim() != 2 || costs.shape(0) != ages.shape(0) ||
      (weights && weights->size() != costs.size())) {
    throw py::value_error("costs, ages and weights must have a row per request");
  }
  Doubles indices({ages.shape(0), ages.shape(1)});
  const IndexProblem problem{costs.data(),
                             weights ? weights->data() : nullptr,
                             ages.data(),
                             indices.mutable_data(),
                             static_cast<std::size_t>(costs.shape(0)),
                             static_cast<std::size_t>(costs.shape(1)),
                             static_cast<std::size_t>(ages.shape(1))};
  without_gil([&] { gittins_indices(problem); });
  return indices;
}

Server server_of(const py::dict& settings) {
  const Server server{settings["step"].cast<std::array<double, 7>>(),
                      settings["experts"].cast<std::array<double, 2>>(),
                      settings["kv_tokens"].cast<std::int64_t>(),
                      settings["slots"].cast<std::int64_t>(),
                      settings["step_tokens"].cast<std::int64_t>(),
                      settings["lookahead"].cast<std::int64_t>(),
                      settings["swaps"].cast<bool>(),
                      settings["swap_seconds"].cast<double>()};
  if (server.slots < 1 || server.slots > server.step_tokens || server.lookahead < 1) {
    throw py::value_error("slots must be from 1 to step_tokens, and lookahead positive");
  }
  return server;
}

Policy policy_of(const py::dict& settings) {
  const std::map<std::string, PolicyKind> kinds{
      {"fcfs", PolicyKind::fcfs},     {"mlfq", PolicyKind::mlfq},
      {"sjf", PolicyKind::sjf},       {"trail", PolicyKind::trail},
      {"oracle", PolicyKind::oracle}, {"sagesched", PolicyKind::sagesched}};
  Policy policy{kinds.at(settings["policy"].cast<std::string>()),
                settings["refresh_tokens"].cast<std::int64_t>(),
                {settings["guard_seconds"].cast<double>(), settings["guard_share"].cast<double>(),
                 settings["guard_memory"].cast<std::int64_t>()},
                settings["margin"].cast<double>(),
                {}};
  if (policy.refresh_tokens < 1 || !(policy.margin >= 0)) throw py::value_error("bad policy");
  return policy;
}

// `predict` and `learn` are Python functions, or None for the pooled history.
py::tuple run_simulation(const Doubles& arrivals, const Integers& inputs, const Integers& outputs,
                         const py::dict& settings, const py::object& predict,
                         const py::object& learn) {
  const Server server = server_of(settings);
  Policy policy = policy_of(settings);
  std::vector<Request> requests(arrivals.size());
  for (py::ssize_t k = 0; k < arrivals.size(); ++k) {
    const Request& added = requests[k] = {arrivals.at(k), inputs.at(k), outputs.at(k)};
    if (!std::isfinite(added.arrival) || std::min(added.input_tokens, added.output_tokens) < 1 ||
        added.input_tokens > server.kv_tokens - added.output_tokens) {
      throw py::value_error("each request must have a time and tokens, and fit");
    }
  }
  PooledHistory history(std::max(1, settings["capacity"].cast<int>()),
                        settings["samples"].cast<int>(), settings["first_guess"].cast<double>());
  Doubles first_token(arrivals.size()), last_token(arrivals.size());
  Integers preemptions(arrivals.size());
  std::fill_n(preemptions.mutable_data(), preemptions.size(), 0);
  const Timeline timeline{first_token.mutable_data(), last_token.mutable_data(),
                          preemptions.mutable_data()};
  Totals totals;
  if (predict.is_none()) {
    policy.predictor = {
        [&](std::size_t, std::int64_t generated, auto& lengths) {
          history.predict(generated, lengths);
        },
        [&](std::size_t request) { history.learn(requests[request].output_tokens); }};
    without_gil([&] { totals = simulate(requests, server, policy, timeline); });
  } else {
    policy.predictor = {[&](std::size_t request, std::int64_t generated, auto& lengths) {
                          const auto found = predict(request, generated).cast<Doubles>();
                          lengths.assign(found.data(), found.data() + found.size());
                        },
                        [&](std::size_t request) { learn(request); }};
    totals = simulate(requests, server, policy, timeline);
  }
  return py::make_tuple(first_token, last_token, preemptions, totals.steps, totals.computed_tokens,
                        totals.peak_kv_tokens);
}

}  // namespace

void bind_scheduler(py::module_& module) {
  module.def("service_costs", costs_of, py::arg("input_tokens").noconvert(),
             py::arg("output_tokens").noconvert());
  module.def("gittins_indices", indices_of, py::arg("costs").noconvert(),
             py::arg("ages").noconvert(), py::arg("weights").noconvert());
  module.def("simulate", run_simulation, py::arg("arrivals").noconvert(),
             py::arg("inputs").noconvert(), py::arg("outputs").noconvert(), py::arg("settings"),
             py::arg("predict"), py::arg("learn"));
}

}  // namespace stanchion::bindings
