/* The thread that keeps time: it cuts late clients, frees the turns of stalled ones, and feeds
 * systemd's watchdog. It takes the locks that every request needs, so a deadlock starves the dog. A
 * hung disk does not, since a restart would not cure it. */
#pragma once

#include "server/http/request.h"

typedef struct td_timer td_timer;

td_status td_timer_start(td_timer **timer, td_service *service, td_error *err);
void td_timer_stop(td_timer *timer);
