// Distances between the distributions that two sets of logits stand for. Classes are the last dimension.
#pragma once

#include <ATen/core/Tensor.h>
#include <freebench/export.h>

namespace freebench::compare {

/// The mean over all rows of KL(exact || actual), in nats.
FREEBENCH_API double mean_kl(const at::Tensor& actual, const at::Tensor& exact);

/// Turns random signs into a vector v such that, for a small change d of the logits, the mean of <v, d>^2 is
/// mean_kl. In each row its covariance is half the Fisher matrix diag(p) - p p^T, over the number of rows.
FREEBENCH_API at::Tensor kl_probe(const at::Tensor& logits, const at::Tensor& signs);

}  // namespace freebench::compare
