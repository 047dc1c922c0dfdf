{{/* What KEDA scales a queue on. Both names are checked by values.schema.json, so they are safe to quote. */}}
{{- define "toolfleet.demand" -}}
SELECT greatest(
  -- Slots in use: a batch takes one.
  (SELECT count(DISTINCT token) FROM toolfleet_calls
    WHERE worker > '{{ .fleet }}|' AND worker < '{{ .fleet }}}' AND queue = '{{ .queue }}')
  -- Calls that lack only a slot: due, and held by no limit or resource.
  + (SELECT count(*) FROM toolfleet_calls
      WHERE lane > '{{ .fleet }}|{{ .queue }}|' AND lane < '{{ .fleet }}|{{ .queue }}}'
        AND due_at <= date_part('epoch', now()) AND waits_for IS NULL
        AND NOT EXISTS (SELECT 1 FROM toolfleet_workers, json_array_elements_text(held_lanes) AS held
                         WHERE fleet = '{{ .fleet }}' AND expires_at > date_part('epoch', now())
                           AND starts_with(lane, held))),
  -- Held calls, and those due within a minute, need one worker and no more.
  (SELECT count(*) FROM (SELECT 1 FROM toolfleet_calls
    WHERE lane > '{{ .fleet }}|{{ .queue }}|' AND lane < '{{ .fleet }}|{{ .queue }}}'
      AND due_at <= date_part('epoch', now()) + 60 ORDER BY lane LIMIT 1) AS soon)
)
{{- end }}
