// Note [The trail]
// Each result remembers which inputs its error seems to come from, and how much it seems to have added
// itself. Followed back from a sink, that gives every site an estimated share of the sink's error. It costs
// no pass over any tensor, and it never decides whether there is a fault: it tells the replays which sites to
// try first, and names the line where there can be no replay.
//
// With e a result's error and d its kernel's own, the kernel's share of the result is |d|^2 / |e|^2. The rest
// goes to the inputs, in proportion to the squares of the errors that they would pass on unmagnified. Where
// two inputs' errors cancel, what is left is what each has gathered since they parted, so the nearest sites
// get it.
#pragma once

#include <boost/container/small_vector.hpp>
#include <map>
#include <set>
#include <span>

#include "rules/observation.h"

namespace freebench::rules {

struct Source {
  std::shared_ptr<const Link> link;
  double weight = 1;  ///< those of one link, or of one sink, add up to 1
};

/// One result of one kernel.
struct Link {
  ~Link();

  KernelRef kernel;
  std::size_t result = 0;
  boost::container::small_vector<std::int64_t, 4> shape;
  Distance distance;
  double error = 0;    ///< relative; for integers, what their flips would do to a sum
  double came_in = 0;  ///< the same of the sources
  double own = 1;      ///< the kernel's share
  double common = 1;   ///< how many times its sources' squared errors exceed its own, as those have cancelled
  std::optional<Distance> own_error;
  boost::container::small_vector<Source, 2> sources;

  bool cancels = false;      ///< terms of opposite signs have cancelled in it
  bool is_choice = false;    ///< integers came to differ here
  bool is_of_range = false;  ///< see Cause
  bool is_moved_by_noise = false;
  double of_zero = 0;        ///< the share of its error that is all there is of a value which should be zero
  double of_unresolved = 0;  ///< or of one which lies far below one rounding of its terms
  double of_flips = 0;       ///< or which comes from choices that differ
  double of_kinks = 0;       ///< or from ReLUs that fell the other way
  KernelRef magnifies_underflow_at;                  ///< if that is why its error has risen steeply
  std::shared_ptr<Cause> cause;                      ///< if it began to be infinite or NaN here
  std::shared_ptr<const Quantizer> quantizer;        ///< if the kernel is one
  std::shared_ptr<const Quantizer> worst_quantizer;  ///< on the way here
  std::shared_ptr<const Residual> residual;          ///< if it is the difference that begins one
  mutable Explain explain;                           ///< for an opaque call that has raised the error
  std::uint64_t order = 0;
  std::uint64_t since = 0;  ///< the order of the oldest link behind it
};

/// For a floating result with this state, which has no trail yet.
std::shared_ptr<Link> link_of(const Observation& seen, const ErrorState& state);
/// For integers of which `share` differ.
std::shared_ptr<Link> link_of_choices(const KernelRef& kernel, std::span<const ErrorState* const> inputs,
                                      double share);

/// A site here is a line in a module, with its calls in forward and in backward.
using Sites = std::set<const Place*>;

struct SiteShare {
  KernelRef kernel;  ///< the one that added the most
  double share = 0;
};

/// How an error gets from some sites to a sink.
struct Route {
  const Link* origin = nullptr;
  std::optional<Distance> own_error;   ///< of the origin
  const Link* magnifier = nullptr;     ///< null if the error never grows much
  const Link* decision = nullptr;      ///< where it flips choices, if most of it does
  const Link* cancellation = nullptr;  ///< where it grew most by cancelling, on the way to the magnifier
  int turns = 0;                       ///< of a loop: how often the origin's kernel added to it
  const Link* last_turn = nullptr;
  Sites between;                               ///< from the origin to the magnifier
  std::vector<std::shared_ptr<Cause>> causes;  ///< of the infinities that began at the sites
};

/// What a replay has measured, by a kernel's position and its result.
using OwnErrors = std::map<std::pair<std::size_t, std::size_t>, Distance>;

/// All links behind a sink. Those must outlast it.
class Trail {
 public:
  explicit Trail(std::span<const Source> ends, OwnErrors measured = {});

  /// Largest first.
  [[nodiscard]] std::vector<SiteShare> sites() const;
  /// The share of the error that has passed through residuals which the program measures.
  [[nodiscard]] double share_from_residuals() const;
  /// Nothing if no link lies at these sites.
  [[nodiscard]] std::optional<Route> route_from(const Sites& sites) const;
  /// From the site with the largest share.
  [[nodiscard]] std::optional<Route> likeliest_route() const;

 private:
  struct Stop {
    const Link* link;
    double flow = 0;  // the share of the sink's error that is this link's
    double own = 1;
    double boosted = 0;  // its flow, times the factor by which the errors that it shares cancel later
    const Distance* own_error = nullptr;
    boost::container::small_vector<std::size_t, 2> sources;

    [[nodiscard]] double gain() const;
  };

  /// For each stop, the share of the origin's site's error that comes in there. Counts the route's turns.
  std::vector<double> passing_from_origin(Route& route) const;
  void find_magnifier(Route& route, std::span<const double> passing) const;

  std::vector<Stop> stops_;  // the latest first
  OwnErrors measured_;
};

}  // namespace freebench::rules
