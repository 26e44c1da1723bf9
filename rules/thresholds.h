// Every threshold behind a verdict, with its reason. Errors are relative L2 distances unless stated
// otherwise, and u is a dtype's unit roundoff.
#pragma once

namespace freebench::rules {

// From where an error matters. The default tolerance is max(kToleratedRoundings u, kLeastTolerance).
inline constexpr double kToleratedRoundings = 8;  ///< so many are ordinary; healthy 16-bit models stay within
inline constexpr double kLeastTolerance = 5e-4;   ///< smaller errors do not show in a loss curve
inline constexpr double kFarOff =
    0.1;  ///< of one 16-bit gradient, which matters by itself as Adam scales each
inline constexpr double kBlockDiscount = 8;  ///< the worst block of a sound tensor is a few times its average
inline constexpr double kMediumSeverity = 0.02;  ///< from here an error can change how a model trains
inline constexpr double kHighSeverity = 0.25;    ///< from here a result is plainly wrong
inline constexpr double kAllNoise = 0.5;         ///< beyond this error a value has no digit left to compare

// Comparing two sizes. See Note [Judged at the sinks].
inline constexpr double kAboveFloor = 4;  ///< times what rounding gives; sound models stay within 2
inline constexpr double kMuchWorse = 2;   ///< the same error varies less than this between runs
inline constexpr double kMagnified = 2;   ///< a kernel that raises an error by this factor has magnified it
inline constexpr double kJump =
    8;  ///< where no floor can be measured, a size this many times another stands out
inline constexpr double kMajority = 0.5;        ///< this share of an error, or of some values, is most of it
inline constexpr double kNextToNothing = 1e-3;  ///< and this share is none
inline constexpr double kFewLines = 8;  ///< an error that needs this many lines is spread over the model

// Chance.
inline constexpr double kFewValues = 8;  ///< fewer values, flips or turns of a loop may do anything by chance
inline constexpr double kChanceOdds = 1000;  ///< sums may be as small as chance makes them once in this many
inline constexpr double kUnlikelyDraw = 6;   ///< standard deviations; once in half a billion

// Quantisation, in times the error that the format explains.
inline constexpr double kUnsound = 2;        ///< MX's own saturation stays below it
inline constexpr double kFlushingError = 3;  ///< if most values become 0; a sparse tensor stays below it
inline constexpr double kTruncating = 1.5;   ///< halfway between rounding to nearest and truncation

// Increments that are rounded away.
inline constexpr double kAbsorbedShare =
    0.25;  ///< rounding to nearest loses this only by dropping increments
inline constexpr double kLeastAbsorbingSteps = 2;  ///< the first step of a warm-up is tiny on purpose
inline constexpr double kChanceShortfall = 2;      ///< standard deviations of what random rounding loses
inline constexpr double kCompensated = 0.75;  ///< Kahan's second tensor holds this much of the first's error

// Harm. Each of these alone raises a small transformer's final loss by five times the gap between two seeds.
inline constexpr double kHarmfulNoise = 0.41;  ///< of the gradient
inline constexpr double kHarmfulBias = 0.08;   ///< likewise
inline constexpr double kHarmfulLoss = 0.12;   ///< of the update

// Probes, for the faults that a twin shares with the program.
inline constexpr double kLeastVariation = 1e-4;  ///< the order of atomic additions moves float32 this far
inline constexpr double kDiscontinuity = 0.1;    ///< noise that moves a plain kernel further has met a step
inline constexpr double kLeastGradientError = 0.01;  ///< one random direction measures no finer
inline constexpr double kSmoothness = 16;            ///< a finite difference must outweigh its doubts by this
inline constexpr double kAmplification = 16;  ///< of a layer's perturbation, which is rougher than a rounding

// Values near the end of their range.
inline constexpr double kNearOverflow = 0.125;  ///< of the dtype's largest value: three doublings are left
inline constexpr double kMaskShare = 0.99;      ///< of the same; a negative value beyond it is a mask's
inline constexpr double kWarningSteps = 200;    ///< time enough to act, and near enough to extrapolate
inline constexpr double kWarningRange =
    0.75;  ///< of the exponents above 1; healthy values rise through the rest
inline constexpr double kLeastGrowthSteps = 16;  ///< fewer may be a spike

// The scan under a budget.
inline constexpr double kLeastScanCost = 0.01;  ///< of a step; no clock shows less
inline constexpr double kScanShare = 0.8;       ///< of a budget; the rest is left for checked steps

// Rescue. Ordinary rounding may leave a deep model further from the wide run than the tolerance.
inline constexpr double kStepTolerances = 2;  ///< a whole step gathers more rounding than one call
inline constexpr double kRescueGain = 4;      ///< a repair that gains this much leaves only ordinary rounding
inline constexpr double kMostAllowance = 4;   ///< tolerances; a larger rest is not ordinary
inline constexpr double kLeastMargin =
    4;  ///< a plan takes in each site that overflows at less growth than this
inline constexpr double kSameError = 1.25;  ///< two plans that mend the same fault differ by less
inline constexpr double kWorthSaving =
    0.02;                                   ///< of a step's bytes; less is not worth a plan that names lines
inline constexpr double kLaterUpdates = 8;  ///< Adam's first update is this many times as large as later ones
inline constexpr double kNeighbourReach = 2;  ///< times a batch's largest value, for its neighbours

// Comparing two records.
inline constexpr double kLeastDivergence = 128;  ///< roundings; two sound kernels differ by a few
inline constexpr double kMaskFrom = 1e38;        ///< such values are masks, and would hide all others
inline constexpr double kSummingError = 1e-14;   ///< what another order leaves in a float64 sum

// msprobe's own limits, for the criteria and the tables that reproduce its verdicts. The arrays go by
// kPrecisions.
inline constexpr double kRatioLimit[] = {1.002, 1.004, 1.0002, 1.0002};         ///< of the worst value
inline constexpr double kCpuTolerance[] = {0x1p-11, 0x1p-8, 0x1p-14, 0x1p-14};  ///< of the worst value
inline constexpr double kCpuBiasLimit = 1e-4;          ///< of the mean error, upwards only
inline constexpr double kBackwardFloor = 1e-3;         ///< smaller gradients count as this in the ratio
inline constexpr double kFirstPreheatLimit = 2.05;     ///< the ratio from which preheat starts
inline constexpr double kLeastCosine = 0.9;            ///< below it, tensors differ whatever their size
inline constexpr double kGoodCosine = 0.99;            ///< below it, they differ unless all errors are small
inline constexpr double kSmallAbsoluteError = 0.001;   ///< which is up to this
inline constexpr double kLargestAbsoluteError = 1;     ///< beyond it, they differ whatever their cosine
inline constexpr double kLeastSignAgreement = 0.97;    ///< of two runs' gradients at their first step
inline constexpr double kLargestAgreementFall = 0.03;  ///< from one step to the next

}  // namespace freebench::rules
