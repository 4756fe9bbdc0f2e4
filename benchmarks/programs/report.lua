-- A wrk script that prints the results as JSON. Arguments: MAX_DELAY_MS [BODY_PATH CONTENT_TYPE].
-- It defines no request() or response(), so wrk calls Lua per request only for a positive delay.

function init(args)
  local max_delay_ms = tonumber(args[1])
  if max_delay_ms > 0 then
    delay = function() return math.random(max_delay_ms) end
  end
  if args[2] then
    wrk.method = "POST"
    wrk.body = assert(io.open(args[2], "rb")):read("*a")
    wrk.headers["Content-Type"] = args[3]
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"request_count": %d, "error_count": %d, "p50": %g, "p99": %g}',
    summary.requests,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout,
    latency:percentile(50) / 1e6,
    latency:percentile(99) / 1e6
  ))
end
