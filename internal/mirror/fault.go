package mirror

import (
	"errors"
	"fmt"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

type lagFault struct{ lag, limit time.Duration }

func (f lagFault) Error() string {
	return fmt.Sprintf("the mirror is %s behind etcd, and max_lag is %s", f.lag, f.limit)
}

// PublicFault returns as much of a fault as any caller may be told. The rest may have etcd's
// addresses, the proxy's user or a path.
func PublicFault(fault error) error {
	if errors.Is(fault, errUnsuitable) || errors.As(fault, new(lagFault)) {
		return fault
	}
	kind := errors.New("the mirror of etcd is not current")
	for _, known := range []error{upstream.ErrCredential, ErrStore, errDiverged} {
		if errors.Is(fault, known) {
			kind = known
		}
	}
	return fmt.Errorf(`%w; "caddy etcd status" gives the cause`, kind)
}
