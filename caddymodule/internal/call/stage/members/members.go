// Package members has the stages by which one proxy stands in for all of a cluster's members.
package members

import (
	"context"
	"net"
	"net/http"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// An Upstream knows the cluster's members.
type Upstream interface {
	Started(context.Context) (members []*pb.Member, proxied bool)
	Roster(context.Context) (upstream.Roster, error)
}

// Advertise gives every member the proxy's client URLs, so that a client that follows the list
// stays here.
type Advertise struct {
	// URLs may give none. They are then the address that the client used.
	URLs    func() []string
	History *History
}

// Concerns takes MemberList.
func (Advertise) Concerns(m *call.Method) bool { return m.Path == pb.Cluster_MemberList_FullMethodName }

// Handle also opens a round, as the client may now call each member at that one address.
func (s Advertise) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	reply, err := next(ctx, c)
	if err != nil {
		return nil, err
	}
	urls := s.URLs()
	if len(urls) == 0 {
		urls = []string{addressUsed(c.HTTP)}
	}
	if fromLowerTier(c) {
		c.Stream.Header = metadata.Join(c.Stream.Header, metadata.Pairs(upstream.ProxiedKey, "true"))
	}
	var list pb.MemberListResponse
	return reply, reply.Edit(&list, func() error {
		started := 0
		for _, m := range list.Members {
			// No client URL is how a member that has not started is known.
			if len(m.ClientURLs) > 0 {
				m.ClientURLs = urls
				started++
			}
		}
		if conn := roundConnection(c); conn != nil {
			s.History.rounds.open(holderOf(c, ""), conn, started, time.Now())
		}
		return nil
	})
}

// History is whose turn it is, for each client of a cluster. It outlasts a reload, which must not
// start the turns again. The zero value is ready.
type History struct {
	turns  turns
	rounds rounds
}

func fromLowerTier(c *call.Call) bool { return len(c.Stream.Metadata()[upstream.ViaKey]) > 0 }

// addressUsed is the URL by which r's client reached the proxy.
func addressUsed(r *http.Request) string {
	secure := ""
	if r.TLS != nil {
		secure = "s"
	}
	host := r.Host
	if local, ok := r.Context().Value(http.LocalAddrContextKey).(net.Addr); ok {
		if local.Network() == "unix" {
			return "unix" + secure + "://" + local.String()
		}
		if _, _, err := net.SplitHostPort(host); err != nil {
			_, port, _ := net.SplitHostPort(local.String())
			host = net.JoinHostPort(strings.Trim(host, "[]"), port)
		}
	}
	return "http" + secure + "://" + host
}
