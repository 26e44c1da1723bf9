// The whole public interface.
#pragma once

#include <freebench/host.h>
#include <freebench/layer.h>
#include <freebench/options.h>
#include <freebench/report.h>
#include <freebench/session.h>
