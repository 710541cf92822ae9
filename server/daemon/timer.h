/* The timer thread. It closes connections that are past a deadline, frees the slots of stalled
 * responses, and pings systemd's watchdog. It locks what every request needs, so a deadlock stops
 * the pings and systemd restarts us. A hung disk does not stop them, since a restart would not cure
 * it. */
#pragma once

#include "server/http/request.h"

typedef struct td_timer td_timer;

td_status td_timer_start(td_timer **timer, td_service *service, td_error *err);
void td_timer_stop(td_timer *timer);
