package standby

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A replacement is the node "heir" on its way to the seat of m2, which is dead,
// in a cluster that is managed elsewhere.
type replacement struct {
	etcd *rig.EtcdCluster
	// client is of m0, as is gate.
	client   *clientv3.Client
	gate     *gate
	hold     *hold
	node     *node
	answered <-chan answer
}

func beginReplacement(t *testing.T, stopAt point) *replacement {
	t.Helper()
	return beginReplacementOn(t, "", stopAt)
}

// beginReplacementOn takes the released Caddy, or "" for this checkout's.
func beginReplacementOn(t *testing.T, released string, stopAt point) *replacement {
	t.Helper()
	s := &replacement{etcd: rig.Cluster(t, 3, rig.EtcdOptions{})}
	s.client, s.gate = s.etcd.Members[0].Client(), newGate(t, s.etcd.Members[0])
	s.etcd.Members[2].Kill()
	behindGate := s.gate.setup()
	behindGate.released = released
	s.node = startNode(t, "heir", behindGate)
	putEventually(t, s.client, "kept", "throughout")
	s.node.WaitReady()
	s.hold = s.gate.holdAt(stopAt)
	s.answered = s.node.beginPromotion("?replace=m2")
	return s
}

// A step is a place in a promotion at which to kill its node.
type step struct {
	name string
	at   point
	// starting is for the one step that is no call: the kill comes as soon as the
	// learner has a log, and at the latest at the point.
	starting bool
	// removed is whether m2 is gone by then, and hasData whether a member has run.
	removed, hasData bool
}

var steps = []step{
	{name: "planned", at: point{method: "MemberRemove"}},
	{name: "removed", at: point{"MemberRemove", true}, removed: true},
	{name: "added", at: point{"MemberAdd", true}, removed: true},
	{name: "starting", at: point{method: "MemberPromote"}, starting: true, removed: true, hasData: true},
	{name: "caught up", at: point{method: "MemberPromote"}, removed: true, hasData: true},
	{name: "promoted", at: point{"MemberPromote", true}, removed: true, hasData: true},
}

func killAt(t *testing.T, step step) *replacement {
	t.Helper()
	s := beginReplacement(t, step.at)
	if step.starting {
		require.Eventually(t, func() bool {
			_, err := os.Stat(filepath.Join(s.node.dataDir, "member", "wal"))
			return err == nil
		}, patience, time.Millisecond)
	} else if s.hold.await(t); step.at == (point{method: "MemberPromote"}) {
		s.node.awaitRole("learner")
	}
	s.node.Kill()
	s.gate.open()
	require.Contains(t, get(t, s.client, planKey), "joining")
	return s
}

func TestANodeKilledAtEachStepFinishesOnItsReturn(t *testing.T) {
	t.Parallel()
	for _, step := range steps {
		t.Run(step.name, func(t *testing.T) {
			t.Parallel()
			s := killAt(t, step)
			s.node.Restart()
			awaitVoters(t, s.client, "m0", "m1", "heir")
			s.node.awaitRole("voter")

			// The quorum now depends on the new voter.
			s.etcd.Members[1].Kill()
			require.Equal(t, "throughout", get(t, rig.Client(t, s.node.clientAddr), "kept"))
		})
	}
}

func TestOthersUndoThePromotionOfANodeKilledAtEachStep(t *testing.T) {
	t.Parallel()
	for _, step := range steps {
		t.Run(step.name, func(t *testing.T) {
			t.Parallel()
			s := killAt(t, step)
			spare := startNode(t, "spare", endpoints(s.etcd.Members[0]).replacingAfter("1s"))
			spare.WaitReady()

			// The spare fills an empty seat, but may not replace m2, which it does not host.
			third := "m2"
			if step.removed {
				third = "spare"
			}
			awaitVoters(t, s.client, "m0", "m1", third)

			if s.node.Restart(); step.hasData {
				s.node.awaitSetAside()
			}
			s.node.awaitRole("proxy")
			require.Equal(t, "throughout", get(t, s.node.client, "kept"))
			awaitVoters(t, s.client, "m0", "m1", third)
		})
	}
}
