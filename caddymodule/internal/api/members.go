package api

import (
	"net"
	"net/http"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// memberList gives every member the proxy's client URLs, so that a client that
// follows the list stays here.
func (h *Handler) memberList(op *operation, r *http.Request) error {
	urls := h.opts.Advertise()
	if len(urls) == 0 {
		urls = []string{addressUsed(r)}
	}
	return h.forward(op, editing(new(pb.MemberListResponse), func(list *pb.MemberListResponse) error {
		if call := op.call; len(call.Metadata()[upstream.ViaKey]) > 0 {
			call.Header = metadata.Join(call.Header, metadata.Pairs(upstream.ProxiedKey, "true"))
		}
		started := 0
		for _, m := range list.Members {
			// No client URL is how a member that has not started is known.
			if len(m.ClientURLs) > 0 {
				m.ClientURLs = urls
				started++
			}
		}
		h.openRound(op, r, started)
		return nil
	}))
}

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
