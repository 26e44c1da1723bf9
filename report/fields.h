// One list of fields per record. report.json, its reader and the CSV files all derive from these.
#pragma once

#include <freebench/report.h>

#include <boost/hana/accessors.hpp>
#include <boost/hana/adapt_struct.hpp>
#include <boost/hana/concept/struct.hpp>
#include <boost/hana/for_each.hpp>
#include <boost/hana/fuse.hpp>

BOOST_HANA_ADAPT_STRUCT(freebench::PathStep, role, api, module, file, line);
BOOST_HANA_ADAPT_STRUCT(freebench::Frame, file, line, function);
BOOST_HANA_ADAPT_STRUCT(freebench::Finding, kind, severity, api, stage, module, file, line, error, limit,
                        count, step, rank, dtype, shape, input, layer, evidence, advice, path, reached,
                        wide_run_shares_it, reproducer, stack, batch, modules, package, workaround);
BOOST_HANA_ADAPT_STRUCT(freebench::ErrorShare, file, line, module, api, stage, share);
BOOST_HANA_ADAPT_STRUCT(freebench::Accuracy, step, rank, loss_error, gradient_error, output_error, parameter,
                        parameter_error, shares, from_branches, lower_bound, tolerance, wide_dtype, floor,
                        bias, lost_update);
BOOST_HANA_ADAPT_STRUCT(freebench::Harm, verdict, noise, bias, lost_update, cost, steps, steps_needed, reason,
                        shares);
BOOST_HANA_ADAPT_STRUCT(freebench::Coverage, seen, checked, skipped, failed, twins_dropped, unseen, scanned);
BOOST_HANA_ADAPT_STRUCT(freebench::Sampling, budget, spent, full_steps, partial_steps);
BOOST_HANA_ADAPT_STRUCT(freebench::MemoryUse, limit, on_device, on_host, on_disk);
BOOST_HANA_ADAPT_STRUCT(freebench::ApiTotals, api, stage, dtype, layer, rank, calls, checked, flagged, fixed,
                        moved, median_error, p99_error, worst_error, amplification, bias, overflow,
                        underflow);
BOOST_HANA_ADAPT_STRUCT(freebench::ModuleTotals, module, stage, rank, checked, median_error, worst_error);
BOOST_HANA_ADAPT_STRUCT(freebench::StepTotals, first_step, last_step, rank, checked, median_error,
                        worst_error);
BOOST_HANA_ADAPT_STRUCT(freebench::LearntLimit, api, stage, dtype, limit, frozen);
BOOST_HANA_ADAPT_STRUCT(freebench::Agreement, verdict, distance, wide_distance, remarks);
BOOST_HANA_ADAPT_STRUCT(freebench::Report, format, complete, handler, rank, steps, dtype, findings, notes,
                        coverage, sampling, apis, modules, timeline, limits, warnings, local_ranks, merged,
                        gaps, accuracy, headline, agreement, memory, harm);

namespace freebench {

/// Calls `visit(name, field)` for each field of a record.
template <class Record, class Visit>
void for_each_field(Record& record, const Visit& visit) {
  boost::hana::for_each(
      boost::hana::accessors<std::remove_const_t<Record>>(),
      boost::hana::fuse([&](auto name, auto member) { visit(name.c_str(), member(record)); }));
}

template <class T>
concept IsRecord = boost::hana::Struct<T>::value;

}  // namespace freebench
