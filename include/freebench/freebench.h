// The whole public interface.
#pragma once

#include <freebench/comparison.h>
#include <freebench/deviation.h>
#include <freebench/device.h>
#include <freebench/gradient_monitor.h>
#include <freebench/host.h>
#include <freebench/layer.h>
#include <freebench/msprobe.h>
#include <freebench/options.h>
#include <freebench/plan.h>
#include <freebench/reference.h>
#include <freebench/report.h>
#include <freebench/session.h>
