/* What the daemon gets from systemd and tells it. Without systemd, all of it does nothing. */
#pragma once

#include <stdint.h>

#include "core/base/error.h"

/* The listening socket of socket activation, or -1. */
td_status td_systemd_socket(int *fd, td_error *err);

/* Asks for more time to start, since a first scan takes as long as the disks need. */
void td_systemd_starting(void);
TD_PRINTF(1, 2) void td_systemd_ready(const char *status_format, ...);
void td_systemd_reloading(void);
void td_systemd_stopping(uint64_t seconds);

/* 0 without a watchdog. */
uint64_t td_systemd_watchdog_ms(void);
void td_systemd_alive(void);
