package console

import (
	"time"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/inspect"
)

// inspectionLife is how long the members' answers are shared. Each costs a connection to every member.
const inspectionLife = 2 * time.Second

// overview asks etcd nothing and scans only the leases, so it can be polled.
func (c *Console) overview(call call) error {
	return writeJSON(call.w, struct {
		// Time is the proxy's, in milliseconds, so that rates do not depend on the network.
		Time    int64           `json:"time"`
		Status  cluster.Status  `json:"status"`
		Traffic inspect.Traffic `json:"traffic"`
	}{time.Now().UnixMilli(), c.cluster.Status(), inspect.TrafficOf(c.cluster)})
}

func (c *Console) members(call call) error {
	status, err := c.inspection.Get(call.Context(), inspectionLife, c.cluster.Inspect)
	if err != nil {
		return err
	}
	return writeJSON(call.w, struct {
		Members []cluster.Member `json:"members"`
	}{status.Members})
}
