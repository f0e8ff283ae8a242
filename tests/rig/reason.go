package rig

import (
	"encoding/json"
	"net/http"
)

// Reason returns the admin API's account of why the default cluster is not ready, or "".
func (c *Caddy) Reason() string {
	c.tb.Helper()
	return c.ReasonOf("default")
}

// ReasonOf is Reason for a named cluster.
func (c *Caddy) ReasonOf(cluster string) string {
	c.tb.Helper()
	status, body := c.Get("/etcd/status")
	var report struct {
		Clusters map[string]struct{ Reason string }
	}
	err := json.Unmarshal([]byte(body), &report)
	if err != nil || status != http.StatusOK {
		c.tb.Fatalf("GET /etcd/status: status %d, error %v: %s", status, err, body)
	}
	return report.Clusters[cluster].Reason
}
