// Finds the line behind a sink that is at fault, once; later steps are matched with it by their trails.
#pragma once

#include "handlers/judge/inquiry.h"
#include "rules/pending_findings.h"

namespace freebench::handlers {

/// Use it within Shadow::exclusively.
class Culprits {
 public:
  struct Culprit {
    rules::Cause cause;
    rules::Sites sites;
    std::weak_ptr<rules::Cause> of_this_step;
  };
  using Ref = std::shared_ptr<Culprit>;

  Culprits(Context& context, rules::PendingFindings& pending) : context_(context), pending_(pending) {}

  /// Null unless the sink's trail leads to one that is known.
  [[nodiscard]] Ref recognise(const Sink& sink) const;
  /// Without a replay, it is where the trail leads, and is not remembered.
  Ref find(Inquiry& inquiry, const Sink& sink, const Inquiry::Blamed& blamed);
  /// The sink is among what it has reached in this step.
  void charge(Culprit& culprit, const Sink& sink, bool is_minor);

  /// For a sink that is excused.
  void note(const Sink& sink, const char* excuse);
  /// Whether no repair has been tried for a NaN or an infinity from there.
  [[nodiscard]] bool is_new(const rules::Cause& cause) const {
    return !confirmed_.contains(signature_of(*cause.origin));
  }
  /// For a sink that a NaN or an infinity has reached.
  void confirm(Inquiry& inquiry, const Sink& sink);

 private:
  using Signature = std::tuple<std::string, int, const std::string*>;  // a line, and an operator there
  static Signature signature_of(const rules::Kernel& kernel) {
    return {kernel.label.place->file, kernel.label.place->line, kernel.label.op};
  }

  Context& context_;
  rules::PendingFindings& pending_;
  std::map<Signature, Ref> known_;
  std::set<Signature> confirmed_;
};

}  // namespace freebench::handlers
