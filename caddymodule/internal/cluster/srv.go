package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/srv"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// srvInterval is between lookups, and srvRetry while the cluster does not answer.
	srvInterval = 5 * time.Second
	srvRetry    = time.Second
	// maxRecords bounds the addresses that are taken from one name.
	maxRecords = 64
)

// An SRV names a cluster by etcd's DNS records. What they list stands for the operator's endpoints.
type SRV struct {
	// Domain is empty if the cluster is not known this way. Name is etcd's --discovery-srv-name.
	Domain, Name string
	Resolvers    []string
	// TLSOnly leaves out the records of plaintext addresses.
	TLSOnly bool
	// InDomain leaves out hosts that are not under Domain. It is for when any public certificate
	// is trusted, as a forged record could then name a host of the forger's own.
	InDomain bool
}

// records are the outcome of the lookups so far.
type records struct {
	endpoints []upstream.Endpoint
	// fault says why there are none.
	fault error
}

// followRecords gives the upstream the endpoints of the records, until ctx ends. When a lookup
// fails or finds nothing, the last ones stay.
func (c *Cluster) followRecords(ctx context.Context, s SRV) {
	schemes := []string{"https", "http"}
	if s.TLSOnly {
		schemes = schemes[:1]
	}
	known, logged := make([][]upstream.Endpoint, len(schemes)), ""
	for {
		var failure error
		for i, scheme := range schemes {
			found, err := s.lookup(ctx, scheme)
			if failure = cmp.Or(failure, err); err == nil {
				known[i] = found
			}
		}
		if ctx.Err() != nil {
			return
		}
		endpoints := slices.Concat(known...)
		if len(endpoints) == 0 && failure == nil {
			failure = s.nothingFound(schemes)
		}
		c.takeRecords(endpoints, failure)
		if failure == nil {
			logged = ""
		} else if failure.Error() != logged {
			logged = failure.Error()
			c.log.Warn("looking up the cluster's SRV records", zap.Error(failure))
		}

		for waited := time.Duration(0); waited == 0 || waited < srvInterval && c.Upstream.Fault() == nil; waited += srvRetry {
			if !wake.Sleep(ctx, srvRetry) {
				return
			}
		}
	}
}

func (c *Cluster) takeRecords(endpoints []upstream.Endpoint, failure error) {
	switch before := c.records.Load(); {
	case len(endpoints) > 0 && !slices.Equal(endpoints, before.endpoints):
		c.log.Info("the SRV records list new endpoints", zap.Stringers("endpoints", endpoints))
		c.records.Store(&records{endpoints: endpoints})
		c.configureUpstream()
	case len(before.endpoints) == 0:
		c.records.Store(&records{fault: failure})
	}
}

func (s SRV) service(scheme string) string { return srv.GetSRVService("etcd-client", s.Name, scheme) }

// lookup returns the endpoints of one scheme, in an order that does not change. A name that does
// not exist has none.
func (s SRV) lookup(ctx context.Context, scheme string) (endpoints []upstream.Endpoint, _ error) {
	_, found, err := upstream.Resolver(s.Resolvers).LookupSRV(ctx, s.service(scheme), "tcp", s.Domain)
	if failed, ok := errors.AsType[*net.DNSError](err); ok && len(found) == 0 && !failed.IsNotFound {
		// The whole error has ports that change each time, and the system's server whichever was asked.
		cause := failed.Err[strings.LastIndex(failed.Err, ":")+1:]
		return nil, fmt.Errorf("cannot look up %s: %s", failed.Name, strings.TrimSpace(cause))
	}
	var addresses []string
	for _, record := range found {
		host := strings.ToLower(strings.TrimSuffix(record.Target, "."))
		if host != "" && (!s.InDomain || strings.HasSuffix("."+host, "."+strings.ToLower(strings.TrimSuffix(s.Domain, ".")))) {
			addresses = append(addresses, net.JoinHostPort(host, strconv.Itoa(int(record.Port))))
		}
	}
	slices.Sort(addresses)
	for _, address := range slices.Compact(addresses) {
		if e, err := upstream.ParseEndpoint(address, scheme == "https"); err == nil && len(endpoints) < maxRecords {
			endpoints = append(endpoints, e)
		}
	}
	return endpoints, nil
}

func (s SRV) nothingFound(schemes []string) error {
	var names []string
	for _, scheme := range schemes {
		names = append(names, fmt.Sprintf("_%s._tcp.%s", s.service(scheme), s.Domain))
	}
	err := fmt.Errorf("there is no usable SRV record for %s", strings.Join(names, " or "))
	if s.InDomain {
		return fmt.Errorf("%w; a host outside that domain needs ca or server_name in the tls block", err)
	}
	return err
}
