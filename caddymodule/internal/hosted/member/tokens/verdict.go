package tokens

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// A Rank is a member's say in what its cluster's tokens are. Members tell each
// other these numbers.
type Rank int

// A standby joins a cluster, an embedded member founds one, and any other member
// neither yields nor has a gate to protect it.
const (
	Standby Rank = iota + 1
	Embedded
	external
)

// A verdict is what is known of one member's tokens. The zero value is nothing.
type verdict struct {
	agrees bool
	// refusal says how they differ from the cluster's, and what to do.
	refusal error
	// spare is whether a quorum serves, with other tokens, without the member.
	spare bool
}

func (v verdict) reached() bool { return v.agrees || v.refusal != nil }

// judge says how signer's tokens differ from the cluster's, or returns nil. answers
// has one for the member itself if it is a voter, and must not be empty.
//
// The cluster's tokens are those of most members of the highest rank. A tie goes
// to JWTs, and then to the lowest ID, so that all members settle it alike.
func judge(signer Signer, answers []answer) error {
	top := slices.MaxFunc(answers, func(a, b answer) int { return cmp.Compare(a.rank, b.rank) }).rank
	deciding := slices.DeleteFunc(slices.Clone(answers), func(a answer) bool { return a.rank != top })
	slices.SortFunc(deciding, func(a, b answer) int {
		switch {
		case a.simple == b.simple:
			return cmp.Compare(a.id, b.id)
		case a.simple:
			return 1
		}
		return -1
	})
	differing := slices.DeleteFunc(slices.Clone(deciding), func(a answer) bool { return a.same })
	if agreeing := len(deciding) - len(differing); agreeing > len(differing) || agreeing == len(differing) && deciding[0].same {
		return nil
	}
	return explain(signer, differing)
}

func explain(signer Signer, differing []answer) error {
	first := differing[0]
	var names []string
	for _, a := range differing {
		if a.simple == first.simple {
			names = append(names, a.name)
		}
	}
	slices.Sort(names)
	seenAt := strings.Join(names, ", ")
	switch {
	case signer.simple():
		return fmt.Errorf("the cluster signs JWTs (seen at %s), and this node's member has simple tokens; set auth_token to the cluster's --auth-token", seenAt)
	case first.simple:
		return fmt.Errorf("the cluster has simple tokens (seen at %s), and this node's member signs JWTs; remove auth_token, or set it to simple", seenAt)
	}
	return fmt.Errorf("the cluster signs JWTs with another key or method (seen at %s); set auth_token to the cluster's --auth-token, with the same priv-key", seenAt)
}
