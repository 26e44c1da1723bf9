// Runs each kernel a second time on the wider twins of its tensors.
#pragma once

#include <freebench/options.h>

#include <optional>

#include "intercept/replay.h"
#include "report/reproducers.h"
#include "shadow/history.h"
#include "shadow/probes.h"
#include "shadow/tape.h"
#include "shadow/twins.h"
#include "shadow/updates.h"

namespace freebench::shadow {

/// What the kernels of a session share. Not safe to use from several threads at once. Use it within an Aside.
class Shadow {
 public:
  Shadow(const Options& options, Ledger& counts, Agenda& work, Reproducers& files,
         Updates::Relocate relocate);

  /// The twins' dtype. Unless the options name one, the first floating tensor that the program uses settles
  /// it.
  at::ScalarType dtype(at::Device device, at::ScalarType first_seen);

  /// A call runs without its twin. The twins of what it writes go, and with `loses_trail` whatever error it
  /// is handed counts as having reached something, since nothing more can be known of it.
  void bypass(const intercept::Argument& argument, const at::Tensor& tensor, bool loses_trail);

  /// A collective is about to start. Errors in what it sends cannot be followed, and so count as having
  /// reached something; the twins of what it receives go.
  void transfer(std::span<const at::Tensor> sent, std::span<const at::Tensor> received, bool sums_gradients);

  /// The program reads this tensor's values.
  void read(const at::Tensor& tensor);

  /// Judges the gradients, and starts them afresh: the optimizer then answers for its own arithmetic alone.
  void end_backward();

  /// Judges what the program keeps, and starts everything afresh, so that errors do not pile up over the
  /// steps.
  void end_step();

  const bool fixes;  ///< results are substituted, and twins are never started afresh
  Ledger& ledger;
  Agenda& agenda;  ///< whatever touches a trace or the tape goes through it, to stay in order
  Reproducers& reproducers;
  Twins twins;
  Tape tape;
  Updates updates;
  Sampler sampler;
  History history;

 private:
  void judge_gradients(std::span<const std::shared_ptr<Trace>> gradients);

  std::vector<std::shared_ptr<Trace>> sent_gradients_;  // they are judged with the others
  bool checks_every_step_;
  std::optional<at::ScalarType> dtype_;
};

}  // namespace freebench::shadow
